package moe

import (
	"unsafe"

	"moego/pkg/gemm"
	"moego/pkg/scale"
	"moego/pkg/tensor"
)

// workspace hands out the parts of one tensor. A pass lays itself out twice: first in a workspace with no memory, to
// learn the size, and then in the real one.
type workspace struct {
	device tensor.Device
	base   unsafe.Pointer
	used   int
}

// partAlignment suits TMA, and keeps parts out of each other's cache lines.
const partAlignment = 256

// place gives a description its memory.
func (w *workspace) place(v *tensor.View) {
	if bytes := v.SpanBytes(); w.base != nil && bytes > 0 {
		v.Data = unsafe.Add(w.base, w.used)
	}
	w.used += tensor.Align(v.SpanBytes(), partAlignment)
}

func (w *workspace) take(name string, dtype tensor.DType, shape ...int) tensor.View {
	v := tensor.Describe(name, w.device, dtype, shape...)
	w.place(&v)
	return v
}

// takeScales has a word for each 128 values of a row. They are column-major, which the GEMMs load fastest.
func (w *workspace) takeScales(dtype tensor.DType, rows, width int) tensor.View {
	v := tensor.Describe("the scales", w.device, dtype, rows, tensor.CeilDiv(width, scaleBlock)).WithStrides(1, scale.Pitch(rows))
	w.place(&v)
	return v
}

// takeRows are BF16 if the type of their scales is 0.
func (w *workspace) takeRows(name string, scalesDType tensor.DType, rows, width int) Rows {
	if scalesDType == 0 {
		return Rows{Values: w.take(name, tensor.BFloat16, rows, width)}
	}
	return Rows{w.take(name, tensor.E4M3, rows, width), w.takeScales(scalesDType, rows, width)}
}

// takeTokens are FP8 rows for a GEMM to gather, which reads four of a row's scales at a time.
func (w *workspace) takeTokens(count, width int) Rows {
	words := tensor.CeilDiv(width, scaleBlock)
	scales := w.take("the tokens' scales", tensor.Float32, count, tensor.Align(words, 4))
	scales.Shape[1] = words
	return Rows{w.take("the tokens", tensor.E4M3, count, width), scales}
}

// takeCopyRoom is for the operands that some GEMMs cannot read in place. They use it in turn.
func (w *workspace) takeCopyRoom(problems ...*gemm.Problem) tensor.View {
	bytes := 0
	for _, p := range problems {
		bytes = max(bytes, p.WorkspaceBytes())
	}
	return w.take("the room for copies", tensor.Uint8, bytes)
}

// rest is where the memory that has not been taken starts.
func (w *workspace) rest() tensor.View {
	v := tensor.View{Device: w.device}
	if w.base != nil {
		v.Data = unsafe.Add(w.base, w.used)
	}
	return v
}

func (w *workspace) describe() tensor.View {
	return tensor.Describe("workspace", w.device, tensor.Uint8, w.used)
}
