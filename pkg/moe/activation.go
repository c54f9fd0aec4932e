package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// Activation is SwiGLU on BF16 rows that have their gates and then their ups. It has the bits of a gated GEMM's.
type Activation struct {
	GateUp, Out  Rows
	Limit        float32 // see gemm.Gating
	RoundsScales bool
}

func checkLimit(c *tensor.Check, limit float32) {
	if !(limit > 0) {
		c.Failf("clamp is %v, but must be positive", limit)
	}
}

func checkGateUp(gateUp *Rows, limit float32) (c tensor.Check, count, width int) {
	x := &gateUp.Values
	c = tensor.CheckOn(x.Device, x.Name)
	c.Kind(x, tensor.BFloat16, 2)
	gateUp.check(&c, x.Size(-2), x.Size(-1))
	c.Multiple("the size of a row of "+x.Name, x.Size(-1), 2*laneChannels)
	checkLimit(&c, limit)
	return c, x.Size(-2), x.Size(-1) / 2
}

// Run writes Out.
func (a *Activation) Run(options *Options) error {
	c, count, width := checkGateUp(&a.GateUp, a.Limit)
	if a.Out.fp8() {
		c.Multiple("with use_fp8, the size of a row of x", 2*width, 2*tensor.VectorBytes)
	}
	a.Out.check(&c, count, width)
	if c.Err != nil || count == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activate.launch(device, strips(count, width), 0, options,
			unsafe.Pointer(&activateParams{
				gateUp: paramsOf(&a.GateUp), out: paramsOf(&a.Out), count: count, width: int32(width), limit: a.Limit,
				roundsScales: a.RoundsScales,
			}))
	}
	cpu.Parallel(count, func(row int) {
		gateUp, values := rowOf[uint16](&a.GateUp.Values, row), make([]uint16, width)
		cpu.SwigluRow(gateUp[:width], gateUp[width:], values, a.Limit)
		a.Out.write(row, values, a.RoundsScales)
	})
	return nil
}

// ActivationBackward has the arguments of backwardParams, which says what is rewritten.
type ActivationBackward struct {
	GateUp, Gradients                   Rows
	Positions, Weights, WeightGradients tensor.View
	Limit                               float32
}

// Run works on the rows that Positions, which must come from a packing, leads to.
func (a *ActivationBackward) Run(options *Options) error {
	c, count, width := checkGateUp(&a.GateUp, a.Limit)
	tokens, topK := a.Positions.Size(-2), a.Positions.Size(-1)
	a.Gradients.check(&c, count, width)
	c.Dense(&a.Positions, tensor.Int32, tokens, topK)
	c.Dense(&a.Weights, tensor.Float32, tokens, topK)
	c.Dense(&a.WeightGradients, tensor.Float32, tokens, topK)
	if c.Err != nil || tokens == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activateBackward.launch(device, tokens*topK, 0, options, unsafe.Pointer(&backwardParams{
			gateUp: paramsOf(&a.GateUp), gradients: paramsOf(&a.Gradients), positions: a.Positions.Address(),
			weights: a.Weights.Address(), weightGradients: a.WeightGradients.Address(), slots: int32(tokens * topK),
			width: int32(width), limit: a.Limit,
		}))
	}
	weights, totals := tensor.Elements[float32](&a.Weights), tensor.Elements[float32](&a.WeightGradients)
	cpu.Parallel(tokens*topK, func(slot int) {
		totals[slot] = 0
		if row := int(tensor.Elements[int32](&a.Positions)[slot]); row >= 0 {
			gateUp := rowOf[uint16](&a.GateUp.Values, row)
			totals[slot] = cpu.SwigluBackwardRow(gateUp[:width], gateUp[width:], rowOf[uint16](&a.Gradients.Values, row), weights[slot], a.Limit)
		}
	})
	return nil
}
