package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// widenParams has the fields of WidenParams in kernels/moe/widening.cu. Strides count elements.
type widenParams struct {
	out                                                rowsParams `cuda:"Rows"` // of all the experts
	values                                             uint64     `cuda:"const u8*"`
	scales                                             uint64     `cuda:"const u32*"`
	expertStride, rowStride, columnStride              int
	scaleExpertStride, scaleRowStride, scaleWordStride int
	experts, rows, width                               int32
	fp4, isAligned                                     bool
}

var wideningProgram = &program{Program: jit.Program{
	File: "moe/widening.cu", Portable: true,
	Constants: map[string]any{"THREADS": threads, "RUN_STRIPS": runStrips},
	Structs:   jit.Structs{"WidenParams": widenParams{}},
}}

// takeWidened returns BF16 experts: those given if they are BF16, and otherwise room for steps.widen to fill.
func (w *workspace) takeWidened(e *Experts) Experts {
	wide := *e
	if e.Down.fp8() {
		wide.GateUp = Weights{Values: w.take("the widened gate_up", tensor.BFloat16, e.count(), e.gateUpRows(), e.hidden())}
		wide.Down = Weights{Values: w.take("the widened down", tensor.BFloat16, e.count(), e.hidden(), e.intermediate())}
	}
	return wide
}

// widen fills what takeWidened has returned for the same experts.
func (s *steps) widen(e, wide *Experts) {
	if e.Down.fp8() {
		s.do(func(o *Options) error { return widenWeights(&e.GateUp, &wide.GateUp.Values, o) })
		s.do(func(o *Options) error { return widenWeights(&e.Down, &wide.Down.Values, o) })
	}
}

// widenWeights multiplies each value by its scale in FP32, and rounds that to BF16. Out is dense.
func widenWeights(w *Weights, out *tensor.View, o *Options) error {
	values, scales := &w.Values, &w.Scales
	experts, rows, width := out.Size(-3), out.Size(-2), out.Size(-1)
	all := Rows{Values: out.Matrix(out.Data, experts*rows, width, width)}
	if out.Device == tensor.CPU {
		cpu.Parallel(experts*rows, func(index int) {
			expert, row := index/rows, index%rows
			scaleRow := row / scaleBlock
			if w.fp4() {
				scaleRow = row
			}
			cpu.WidenWeightsRow(rowOf[uint16](&all.Values, index), values.At(expert, row, 0), values.Stride(-1),
				scales.At(expert, scaleRow, 0), scales.Stride(-1), w.fp4())
		})
		return nil
	}
	return wideningProgram.launch("widen_weights", out.Device, grid{units: strips(experts*rows, width)}, o, unsafe.Pointer(&widenParams{
		out: paramsOf(&all), values: values.Address(), scales: scales.Address(),
		expertStride: values.Stride(-3), rowStride: values.Stride(-2), columnStride: values.Stride(-1),
		scaleExpertStride: scales.Stride(-3), scaleRowStride: scales.Stride(-2), scaleWordStride: scales.Stride(-1),
		experts: int32(experts), rows: int32(rows), width: int32(width), fp4: w.fp4(), isAligned: values.HasAlignedRows(),
	}))
}
