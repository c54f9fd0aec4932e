package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// swigluCastParams has the fields of SwigluCastParams in kernels/moe/fp8_cast.cu.
type swigluCastParams struct {
	kept                keptParams       `cuda:"KeptRows"`
	gradients           rowsParams       `cuda:"Rows"` // of the activations
	gateUp, activations castsParams      `cuda:"Casts"`
	ends                expertEndsParams `cuda:"ExpertEnds"`
	slots, positions    uint64           `cuda:"const int*"`
	weights             uint64           `cuda:"const float*"`
	partialSums         uint64           `cuda:"float*"` // [squares across][rows]
	weightGradients     uint64           `cuda:"float*"`
	slotCount, width    int32
	swiglu              cpu.SwigluForm
}

// castsInActivation says that one kernel differentiates the activation and casts the results, which halves their traffic.
func (b *Backward) castsInActivation() bool {
	e := &b.Experts
	return e.CastsToFP8 && b.Gradient.Device != tensor.CPU && !e.Form.hasOwnActivation() && !e.Form.hasOutputStep() && e.Swiglu.IsPlain()
}

// differentiateActivation fills the operands of the gates and ups, and of the activations.
func (b *Backward) differentiateActivation(s *steps) {
	if b.castsInActivation() {
		s.do(b.castSwigluGradients)
		return
	}
	s.do(b.activation.Run)
	b.cast(s, &b.gemms.gateUp)
	b.cast(s, &b.gemms.activations)
}

func (b *Backward) castSwigluGradients(o *Options) error {
	p, g, device := &b.packing, &b.gemms, b.Gradient.Device
	castsOf := func(o *operand) castsParams {
		return castsParams{paramsOf(&o.rows), paramsOf(&o.columns), leastRowsAmax}
	}
	params := unsafe.Pointer(&swigluCastParams{
		kept: b.activation.Kept.params(), gradients: paramsOf(&g.activations.values), gateUp: castsOf(&g.gateUp), activations: castsOf(&g.activations),
		ends: endsParamsOf(&p.ends, p.capacity), slots: p.slots.Address(), positions: p.positions.Address(),
		weights: b.TopKWeights.Address(), partialSums: b.partialSums.Address(), weightGradients: b.OfWeights.Address(),
		slotCount: int32(p.positions.Count()), width: int32(b.Experts.intermediate()), swiglu: b.Experts.Swiglu.Form(),
	})
	if squares := b.partialSums.Count() / scaleBlock; squares > 0 {
		if err := castProgram.launch("cast_swiglu_gradients", device, grid{firstBlocks: squares}, o, params); err != nil {
			return err
		}
	}
	return castProgram.launch("sum_weight_gradients", device, grid{units: tensor.CeilDiv(p.positions.Count(), 32)}, o, params)
}
