// Package scale puts scale factors in the layouts that kernels and engines expect.
package scale

import "moego/pkg/tensor"

// Pitch is the distance between the columns of an MN-major matrix of 4-byte scales: TMA needs multiples of 16 bytes.
func Pitch(rows int) int { return tensor.Align(rows, 4) }

// MNMajorStrides returns the strides of an FP32 matrix, or a stack of them, in the MN-major TMA-aligned layout.
func MNMajorStrides(sf *tensor.View) ([]int, error) {
	c := tensor.CheckOn(sf.Device, sf.Name)
	if sf.Dims != 2 && sf.Dims != 3 {
		c.Failf("%s has shape %s, but must be 2- or 3-dimensional", sf.Name, tensor.List(sf.Shape[:sf.Dims]))
	}
	c.Kind(sf, tensor.Float32, sf.Dims)
	if c.Err != nil {
		return nil, c.Err
	}
	pitch := Pitch(sf.Size(-2))
	return []int{pitch * sf.Size(-1), 1, pitch}[3-sf.Dims:], nil
}
