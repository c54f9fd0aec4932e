package protocol

import (
	"moego/pkg/nvfp4"
	"moego/pkg/tensor"
)

// Format is what a dispatch sends rows as.
type Format int32

// The formats. All but the first are cast from BF16.
const (
	Plain              Format = iota // the caller's bytes, with any scales that come with them
	FP8                              // E4M3 with an FP32 scale for each 128 values
	FP8PowersOfTwo                   // the same, with scales rounded up to powers of two
	FP8PackedExponents               // the same again, with the scales delivered as four exponent bytes to a word
	NVFP4                            // E2M1 with an E4M3 scale for each 16 values, and one global scale
	NVFP4Exponents                   // E2M1 with an exponent byte for each 16 values
)

// formats has the name that errors give each, and that of its FORMAT_ENTRIES in slots.cu.
var formats = [...]struct{ name, kernels string }{
	Plain: {"BF16", "plain"}, NVFP4: {"NVFP4", "nvfp4"}, NVFP4Exponents: {"NVFP4 with use_ue8m0_for_sf", "nvfp4"},
	FP8: {"FP8", "fp8"}, FP8PowersOfTwo: {"FP8 with round_scale", "fp8"}, FP8PackedExponents: {"FP8 with use_ue8m0", "fp8"},
}

// Kernel names the one that does a job in this format.
func (f Format) Kernel(job string) string { return job + "_" + formats[f].kernels }

// IsNVFP4 holds for both kinds of scales.
func (f Format) IsNVFP4() bool { return f == NVFP4 || f == NVFP4Exponents }

const (
	scaleBlock = 128
	// PartScales is the most that one part of a Plain row has.
	PartScales = 16
)

// RowFormat is a row as it travels: its values, and then its scales.
type RowFormat struct {
	ValueBytes, ScaleWords int
	Parts                  int // that a warp moves, and that a flag stands for
	DType, ScalesDType     tensor.DType
}

// PlainRow describes a row that is sent as it is.
func PlainRow(bytes, scaleWords int, dtype, scalesDType tensor.DType) RowFormat {
	parts := max(tensor.CeilDiv(bytes, 2*PartChannels), tensor.CeilDiv(scaleWords, PartScales))
	return RowFormat{bytes, scaleWords, parts, dtype, scalesDType}
}

// Row describes a row of BF16 channels in this format.
func (f Format) Row(hidden int) RowFormat {
	parts := tensor.CeilDiv(hidden, PartChannels)
	switch {
	case f == Plain:
		return PlainRow(2*hidden, 0, tensor.BFloat16, 0)
	case f.IsNVFP4():
		return RowFormat{ValueBytes: hidden / 2, ScaleWords: hidden / nvfp4.GroupChannels, Parts: parts, DType: tensor.Uint8}
	}
	return RowFormat{hidden, tensor.CeilDiv(hidden, scaleBlock), parts, tensor.E4M3, tensor.Float32}
}

// WeightsAt is where a slot has the top-k weights, if it has any.
func (r RowFormat) WeightsAt() int { return r.ValueBytes + 4*r.ScaleWords }

// NVFP4Layout is that of the rows that the call delivers.
func (c *Call) NVFP4Layout() nvfp4.Layout {
	s := c.Shape
	return nvfp4.Layout{Matrices: s.LocalExperts(), Rows: s.GroupCapacity(), Channels: s.Hidden, Exponents: c.Format == NVFP4Exponents}
}
