package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// Activation is SwiGLU on BF16 rows of gates and ups. It has the bits of a gated GEMM's.
type Activation struct {
	GateUp, Out  Rows
	Swiglu       gemm.Swiglu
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
	c, count, width := checkGateUp(&a.GateUp, a.Swiglu)
	name, runRow, experts := "activate", a.runRow, a.Ends.Count()
	var end uint64
	if a.Ends.Present() {
		c.Range("the number of rows", count, 0, MaxSlots)
		c.Range("the number of experts", experts, 1, MaxExperts)
		c.Dense(&a.Ends, tensor.Int32, experts)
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
		return activationProgram.launch(name, device, grid{units: strips(count, width)}, options, unsafe.Pointer(&activateParams{
			gateUp: paramsOf(&a.GateUp), out: paramsOf(&a.Out), weights: a.Weights.Address(), end: end,
			count: count, width: int32(width), swiglu: a.Swiglu.Form(), roundsScales: a.RoundsScales, interleaved: a.Interleaved,
		}))
	}
	if a.Ends.Present() {
		count = min(int(tensor.Elements[int32](&a.Ends)[experts-1]), count)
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
	GateUp, Gradients                   Rows
	Positions, Weights, WeightGradients tensor.View
	Swiglu                              gemm.Swiglu // which must be plain
}

// Run works on the rows that Positions, which must come from a packing, leads to.
func (a *ActivationBackward) Run(options *Options) error {
	c, count, width := checkGateUp(&a.GateUp, a.Swiglu)
	tokens, topK := a.Positions.Size(-2), a.Positions.Size(-1)
	a.Gradients.check(&c, count, width, false)
	c.Dense(&a.Positions, tensor.Int32, tokens, topK)
	c.Dense(&a.Weights, tensor.Float32, tokens, topK)
	c.Dense(&a.WeightGradients, tensor.Float32, tokens, topK)
	if c.Err != nil || tokens == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activationProgram.launch("activate_backward", device, grid{units: tokens * topK}, options, unsafe.Pointer(&backwardParams{
			gateUp: paramsOf(&a.GateUp), gradients: paramsOf(&a.Gradients), positions: a.Positions.Address(),
			weights: a.Weights.Address(), weightGradients: a.WeightGradients.Address(), slots: int32(tokens * topK),
			width: int32(width), swiglu: a.Swiglu.Form(),
		}))
	}
	weights, totals := tensor.Elements[float32](&a.Weights), tensor.Elements[float32](&a.WeightGradients)
	cpu.Parallel(tokens*topK, func(slot int) {
		totals[slot] = 0
		if row := int(tensor.Elements[int32](&a.Positions)[slot]); row >= 0 {
			gateUp := rowOf[uint16](&a.GateUp.Values, row)
			totals[slot] = cpu.SwigluBackwardRow(gateUp[:width], gateUp[width:], rowOf[uint16](&a.Gradients.Values, row), weights[slot], a.Swiglu.Form())
		}
	})
	return nil
}
