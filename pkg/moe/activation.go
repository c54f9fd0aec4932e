package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// Activation is SwiGLU on BF16 rows of gates and ups. It has the bits of a gated GEMM's. With a Form it is that
// form's bias and activation.
type Activation struct {
	GateUp, Out  Rows
	Swiglu       gemm.Swiglu
	Form         *Form // optional; it needs Ends
	RoundsScales bool
	Interleaved  bool        // a row has 8 gates and 8 ups in turn, and not all its gates first
	Ends         tensor.View // optional: each expert's end row; rows after the last are neither read nor written

	// With Weights it is Mega MoE's own instead, for interleaved rows. Results are multiplied by their rows' weights before
	// they are rounded, and FP8 ones have an exponent for each 32 values.
	Weights tensor.View
}

func checkGateUp(gateUp *Rows, swiglu gemm.Swiglu) (c tensor.Check, count, width int) {
	x := &gateUp.Values
	c = tensor.CheckOn(x.Device, x.Name)
	c.Kind(x, tensor.BFloat16, 2)
	gateUp.check(&c, x.Size(-2), x.Size(-1), false)
	c.Multiple("the size of a row of "+x.Name, x.Size(-1), 2*laneChannels)
	swiglu.Check(&c)
	return c, x.Size(-2), x.Size(-1) / 2
}

// Run writes Out.
func (a *Activation) Run(options *Options) error {
	if a.Form.hasOwnActivation() {
		return a.runForm(options)
	}
	c, count, width := checkGateUp(&a.GateUp, a.Swiglu)
	name, runRow, experts := "activate", a.runRow, a.Ends.Count()
	var end uint64
	if a.Ends.Present() {
		checkEnds(&c, &a.Ends, count)
		end = a.Ends.Address() + uint64(4*(experts-1))
	}
	if a.Weights.Present() {
		name, runRow = "activate_interleaved", a.runInterleavedRow
		c.Dense(&a.Weights, tensor.Float32, count)
	}
	if a.Out.fp8() {
		c.Multiple("with use_fp8, the size of a row of x", 2*width, 2*tensor.VectorBytes)
	}
	a.Out.check(&c, count, width, a.Weights.Present())
	if c.Err != nil || count == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activationProgram.launch(name, device, grid{units: strips(count, width), fillsSMs: true}, options, unsafe.Pointer(&activateParams{
			gateUp: paramsOf(&a.GateUp), out: paramsOf(&a.Out), weights: a.Weights.Address(), end: end,
			count: count, width: int32(width), swiglu: a.Swiglu.Form(), roundsScales: a.RoundsScales, interleaved: a.Interleaved,
		}))
	}
	if a.Ends.Present() {
		count = rowsInUse(&a.Ends, count)
	}
	cpu.Parallel(count, runRow)
	return nil
}

func (a *Activation) runRow(row int) {
	width := a.Out.Values.Size(-1)
	gateUp, values := rowOf[uint16](&a.GateUp.Values, row), make([]uint16, width)
	run, form := width, a.Swiglu.Form() // the gates that lie together
	if a.Interleaved {
		run = laneChannels
	}
	for first := 0; first < width; first += run {
		cpu.SwigluRow(gateUp[2*first:], gateUp[2*first+run:], values[first:first+run], form)
	}
	a.Out.write(row, values, a.RoundsScales)
}

func (a *Activation) runInterleavedRow(row int) {
	values := make([]float32, a.Out.Values.Size(-1))
	cpu.InterleavedSwigluRow(rowOf[uint16](&a.GateUp.Values, row), values, tensor.Elements[float32](&a.Weights)[row], a.Swiglu.Form())
	if !a.Out.fp8() {
		cpu.RoundRow(values, rowOf[uint16](&a.Out.Values, row))
		return
	}
	words := make([]uint32, a.Out.Scales.Size(-1))
	cpu.QuantiseMXFP8Row(values, rowOf[byte](&a.Out.Values, row), words)
	for i, word := range words {
		*(*uint32)(a.Out.Scales.At(0, row, i)) = word
	}
}

// ActivationBackward has the arguments of backwardParams, which says what is rewritten.
type ActivationBackward struct {
	Kept                                KeptRows // optional: the gates and ups
	GateUp, Gradients                   Rows
	Positions, Weights, WeightGradients tensor.View // without Weights, the Gradients include them already
	Swiglu                              gemm.Swiglu
	Form                                *Form       // optional
	Ends                                tensor.View // each expert's end row; plain SwiGLU with Weights needs none
}

// Run works on the rows that Positions, which must come from a packing, leads to.
func (a *ActivationBackward) Run(options *Options) error {
	if a.Form.hasOwnActivation() || !a.Swiglu.IsPlain() || !a.Weights.Present() {
		return a.runForm(options)
	}
	c, count, width := checkGateUp(&a.GateUp, a.Swiglu)
	tokens, topK := a.Positions.Size(-2), a.Positions.Size(-1)
	a.Gradients.check(&c, count, width, false)
	checkSlots(&c, &a.Positions, &a.Weights, &a.WeightGradients, true)
	if c.Err != nil || tokens == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activationProgram.launch("activate_backward", device, grid{units: tokens * topK}, options, unsafe.Pointer(&backwardParams{
			kept:   a.Kept.or(&a.GateUp, &a.Positions).params(),
			gateUp: paramsOf(&a.GateUp), gradients: paramsOf(&a.Gradients), positions: a.Positions.Address(),
			weights: a.Weights.Address(), weightGradients: a.WeightGradients.Address(), slots: int32(tokens * topK),
			width: int32(width), swiglu: a.Swiglu.Form(),
		}))
	}
	forEachSlot(&a.Positions, &a.Weights, &a.WeightGradients, func(slot, row int, weight float32) float32 {
		gateUp := a.Kept.copyTo(rowOf[uint16](&a.GateUp.Values, row), slot)
		return cpu.SwigluBackwardRow(gateUp[:width], gateUp[width:], rowOf[uint16](&a.Gradients.Values, row), weight, a.Swiglu.Form())
	})
	return nil
}
