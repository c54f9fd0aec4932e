// Package nvfp4 has the layout of NVFP4 matrices, and casts to and from it. kernels/nvfp4/format.cuh has the numbers.
package nvfp4

import (
	"unsafe"

	"moego/pkg/tensor"
)

// A scale byte covers a block of channels, and a word of four a group. Scales are padded to whole tiles of rows.
const (
	BlockChannels = 16
	GroupChannels = 64
	TileRows      = 128
)

// Layout describes a stack of matrices.
type Layout struct {
	Matrices, Rows, Channels int
	Exponents                bool // scales are bare exponents instead of E4M3
}

// RowTiles is the number of tiles that hold one matrix's scales.
func (l Layout) RowTiles() int { return tensor.CeilDiv(l.Rows, TileRows) }

// Groups is the number of words of scales in a row.
func (l Layout) Groups() int { return l.Channels / GroupChannels }

// Describe returns the permuted views that DeepEP does, without memory. Under Exponents it types the scales as int32 and
// uses only the first quarter of their memory.
func (l Layout) Describe(device tensor.Device) (codes, scales tensor.View) {
	half, tiles, groups, dtype := l.Channels/2, l.RowTiles(), l.Groups(), tensor.E4M3
	if l.Exponents {
		dtype = tensor.Int32
	}
	return tensor.Describe("values", device, tensor.Uint8, l.Rows, half, l.Matrices).WithStrides(half, 1, l.Rows*half),
		tensor.Describe("scales", device, dtype, 32, 4, tiles, 4, groups, l.Matrices).WithStrides(16, 4, 512*groups, 1, 512, 512*groups*tiles)
}

// Check requires those views.
func (l Layout) Check(c *tensor.Check, codes, scales *tensor.View) {
	wantedCodes, wantedScales := l.Describe(codes.Device)
	c.Like(codes, &wantedCodes)
	c.Like(scales, &wantedScales)
	if (codes.Address()|scales.Address())%tensor.VectorBytes != 0 {
		c.Failf("%s and %s must both start at multiples of %d bytes", codes.Name, scales.Name, tensor.VectorBytes)
	}
}

// ScaleWord is the four scales of one row and group, on the CPU.
func (l Layout) ScaleWord(scales *tensor.View, matrix, row, group int) []byte {
	word := TileRows*((matrix*l.RowTiles()+row/TileRows)*l.Groups()+group) + 4*(row%32) + row%TileRows/32
	return unsafe.Slice((*byte)(unsafe.Add(scales.Data, 4*word)), 4)
}

// CheckGlobalScale requires an FP32 tensor of any shape, of which the first element counts.
func CheckGlobalScale(c *tensor.Check, scale *tensor.View) {
	c.Kind(scale, tensor.Float32, scale.Dims)
	if scale.Count() == 0 {
		c.Failf("%s is empty, but must have at least one element", scale.Name)
	}
}
