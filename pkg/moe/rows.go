// Package moe runs a MoE layer, forward and backward: on one device, and with a Group over the exchange. It orders the
// GEMMs and the exchange's calls, and has the kernels around them that pack tokens by expert, activate, and sum them
// back. kernels/moe has the GPU's side of those.
package moe

import (
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// The limits of a layer. A warp has a lane for each top-k slot, and rows are numbered in 32 bits.
const (
	MaxExperts = 4096
	MaxTopK    = 32
	MaxSlots   = 1 << 30
	MaxWidth   = 1 << 24
)

const (
	scaleBlock   = 128
	laneChannels = 8
)

// Rows is a BF16 matrix, or an FP8 one and its scales for each 128 values of a row, which may have any strides.
type Rows struct{ Values, Scales tensor.View }

func (r *Rows) fp8() bool { return r.Scales.Present() }

// hasExponents says that a word of scales has an exponent for each 32 values, and is no float.
func (r *Rows) hasExponents() bool { return r.Scales.DType == tensor.Int32 }

func (r *Rows) check(c *tensor.Check, count, width int, hasExponents bool) {
	if width < laneChannels || width > MaxWidth || width%laneChannels != 0 { // or else the name is not worth its allocation
		c.Range("the size of a row of "+r.Values.Name, width, laneChannels, MaxWidth)
		c.Multiple("the size of a row of "+r.Values.Name, width, laneChannels)
	}
	dtype := tensor.E4M3
	switch {
	case !r.fp8():
		dtype = tensor.BFloat16
	case hasExponents:
		c.Multiple("the size of a row with exponents", width, scaleBlock)
		c.Shape(&r.Scales, tensor.Int32, count, width/scaleBlock)
	default:
		c.Shape(&r.Scales, tensor.Float32, count, tensor.CeilDiv(width, scaleBlock))
	}
	c.Shape(&r.Values, dtype, count, width)
	c.AlignedRows(&r.Values)
}

func rowOf[T any](v *tensor.View, row int) []T {
	return unsafe.Slice((*T)(v.At(0, row, 0)), v.Size(-1)*v.DType.Bytes()/int(unsafe.Sizeof(*new(T))))
}

func (r *Rows) scale(row, block int) *uint32 { return (*uint32)(r.Scales.At(0, row, block)) }

// write stores a BF16 row, cast if need be.
func (r *Rows) write(row int, values []uint16, roundsScales bool) {
	if !r.fp8() {
		copy(rowOf[uint16](&r.Values, row), values)
		return
	}
	scales := make([]float32, r.Scales.Size(-1))
	cpu.QuantiseRow(values, rowOf[byte](&r.Values, row), scales, roundsScales)
	for block, scale := range scales {
		*r.scale(row, block) = math.Float32bits(scale)
	}
}

// copyRow takes a row of the same type, or casts a BF16 one.
func (r *Rows) copyRow(row int, source *Rows, sourceRow int) {
	if !source.fp8() {
		r.write(row, rowOf[uint16](&source.Values, sourceRow), false)
		return
	}
	copy(rowOf[byte](&r.Values, row), rowOf[byte](&source.Values, sourceRow))
	for block := range r.Scales.Size(-1) {
		*r.scale(row, block) = *source.scale(sourceRow, block)
	}
}
