// Package scale puts scale factors in the layouts that kernels and engines expect.
package scale

import "moego/pkg/tensor"

// maxSize keeps a row or a column, rounded up to a tile, within a kernel's 32 bits.
const maxSize = 1 << 30

// Pitch is the distance between the columns of an MN-major matrix of 4-byte scales: TMA needs multiples of 16 bytes.
func Pitch(rows int) int { return tensor.Align(rows, 4) }

// MNMajorStrides returns the strides of an FP32 matrix, or a stack of them, in the MN-major TMA-aligned layout.
func MNMajorStrides(sf *tensor.View) ([]int, error) {
	c := checkMatrices(sf)
	if c.Err != nil {
		return nil, c.Err
	}
	return mnMajorStrides(sf.Dims, sf.Size(-2), sf.Size(-1)), nil
}

func mnMajorStrides(dims, rows, columns int) []int {
	return []int{Pitch(rows) * columns, 1, Pitch(rows)}[3-dims:]
}

// checkMatrices starts a check by requiring an FP32 matrix, or a stack of them.
func checkMatrices(sf *tensor.View) tensor.Check {
	c := tensor.CheckOn(sf.Device, sf.Name)
	if sf.Dims != 2 && sf.Dims != 3 {
		c.Failf("%s has shape %s, but must be 2- or 3-dimensional", sf.Name, tensor.List(sf.Shape[:sf.Dims]))
	}
	c.Kind(sf, tensor.Float32, sf.Dims)
	return c
}

// hasStrides ignores the dimensions along which there is no second element to reach.
func hasStrides(v *tensor.View, strides []int) bool {
	for i, stride := range strides {
		if v.Shape[i] > 1 && v.Strides[i] != stride {
			return v.Count() == 0
		}
	}
	return true
}

func checkMNMajor(c *tensor.Check, v *tensor.View) {
	if c.Err != nil {
		return
	}
	if strides := mnMajorStrides(v.Dims, v.Size(-2), v.Size(-1)); !hasStrides(v, strides) {
		c.Failf("%s has strides %s, but packed scales must have the MN-major strides %s",
			v.Name, tensor.List(v.Strides[:v.Dims]), tensor.List(strides))
	}
}
