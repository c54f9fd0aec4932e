package moe

import (
	"cmp"
	"slices"

	"moego/pkg/ep"
	"moego/pkg/gemm"
	"moego/pkg/restride"
	"moego/pkg/tensor"
)

// What the Python side of Mega MoE needs to know.
//
//python:export
const (
	MegaTokenUnit = 1920 // what callers expect a buffer's rows to be a multiple of
	MegaCalls     = 2    // the dispatch and the combine
)

// MegaSizes are those of a buffer for Mega MoE.
type MegaSizes struct {
	Ranks, Experts, Tokens, TopK, Hidden, Intermediate int
	FP8                                                bool // of the tokens, which are otherwise BF16
}

// Check names the first size that breaks a rule.
func (s *MegaSizes) Check() error {
	c := tensor.CheckOn(tensor.CPU, "the sizes")
	c.Range("the number of ranks", s.Ranks, 1, ep.MaxRanks)
	c.Range("num_experts", s.Experts, 1, ep.MaxExperts)
	if c.Err == nil && s.Experts%s.Ranks != 0 {
		c.Failf("num_experts is %d, but must be a multiple of the number of ranks, %d", s.Experts, s.Ranks)
	}
	c.Range("num_max_tokens_per_rank", s.Tokens, 1, ep.MaxCapacity)
	c.Range("num_topk", s.TopK, 1, MaxTopK)
	unit := laneChannels
	if s.FP8 {
		unit = scaleBlock
	}
	c.Range("hidden", s.Hidden, unit, ep.MaxHidden)
	c.Multiple("hidden", s.Hidden, unit)
	c.Range("intermediate_hidden", s.Intermediate, unit, MaxWidth/2)
	c.Multiple("intermediate_hidden", s.Intermediate, unit)
	return c.Err
}

// Mega is a call of Mega MoE, whose experts are interleaved.
//
// Tokens with float scales take the layer's own steps. For the others each slot's weight applies before the second GEMM.
type Mega struct {
	Sizes        MegaSizes
	Inputs       ep.Rows // of the whole buffer, whose first rows are the call's
	Routed       Experts
	Shared       Experts     // optional: all of them as one expert, whose intermediate size is the sum of theirs
	BF16Tokens   tensor.View // for a BF16 shared expert beside FP8 tokens
	Sums         tensor.View
	Counters     tensor.View // optional: gains each local expert's count
	LikelyTokens int         // optional: the mean of the ranks' tokens
	Options

	gemms        swigluGEMMs
	gemmCounters tensor.View
}

func (m *Mega) tokens() Rows { return Rows{m.Inputs.Values, m.Inputs.Scales} }

func (m *Mega) hasFloatScales() bool { return m.Inputs.Scales.DType == tensor.Float32 }

func (m *Mega) hasShared() bool { return m.Shared.Down.Values.Present() }

// RunOn makes the call.
func (m *Mega) RunOn(g *Group) error {
	err := m.check()
	for _, input := range []*tensor.View{&m.Inputs.Values, &m.Inputs.Scales, &m.Inputs.TopKIdx, &m.Inputs.TopKWeights} {
		input.Shape[0] = m.Sums.Size(-2)
	}
	m.Routed.repeatsExponents, m.Shared.repeatsExponents = m.hasFloatScales(), m.hasFloatScales()
	var shared LocalPass
	if err == nil && m.hasShared() {
		tokens := m.tokens()
		if m.Sizes.FP8 && !m.Shared.Down.fp8() {
			tokens = Rows{Values: m.BF16Tokens}
		}
		shared = &Forward{Experts: m.Shared, Inputs: SharedInputs(&m.Shared, &tokens, &tensor.View{}), Options: m.Options}
		err = shared.check()
	}
	return g.inPass(0, &m.Options, err, func(s *steps) {
		if m.Sizes.Ranks == 1 && m.hasFloatScales() && !m.Counters.Present() {
			m.runAlone(s, shared)
		} else {
			m.runWithExchange(s, shared)
		}
	})
}

func (m *Mega) runAlone(s *steps, shared LocalPass) {
	routed := &Forward{
		Experts: m.Routed, Inputs: Inputs{Tokens: m.tokens(), TopKIdx: m.Inputs.TopKIdx, TopKWeights: m.Inputs.TopKWeights}, Options: m.Options,
	}
	var pass Pass = routed
	if shared != nil {
		pass = &WithShared{Routed: routed, Shared: shared}
	}
	outputs, err := pass.Plan(nil)
	s.allocate(slices.DeleteFunc(outputs, func(v *tensor.View) bool { return v == &routed.Out }), err)
	routed.Out.Data = m.Sums.Data
	s.do(func(*Options) error { return pass.Run() })
}

// From so many rows for each expert, the GEMMs claim their tiles. That needs counters, whose clearing is one more step.
const leastRowsToClaim = 64

func (m *Mega) runWithExchange(s *steps, shared LocalPass) {
	c := &ep.Call{In: m.Inputs, CumulativeCounts: m.Counters, Stream: m.Stream}
	c.Handle.Capacity, c.Handle.Experts = m.Sizes.Tokens, m.Sizes.Experts
	t := &roundTrip{steps: s, dispatch: c, likelyTokens: m.LikelyTokens}
	t.layOut = func(w *workspace) { m.layOut(w, t) }

	// A GPU does not wait for the counts. It cannot know its peers' tokens, and so has room for their capacity.
	room := m.Sizes.Tokens
	if m.Sums.Device == tensor.CPU && !s.Captured {
		room = 0
	}
	s.duringDispatch(shared, &t.bias, func() { t.deliver(room) })
	if m.gemmCounters.Present() {
		s.do(func(o *Options) error { return restride.Zero(m.gemmCounters, o.Stream) })
	}
	m.gemms.run(s)
	var reduction ep.Reduction
	if m.hasFloatScales() {
		reduction = layerReduction
	}
	t.combine(reduction, m.Sums)
}

func (m *Mega) layOut(w *workspace, t *roundTrip) {
	if !m.hasFloatScales() {
		m.gemms.layOutWeighing(w, &m.Routed, &t.rows, &t.results, &t.ends, &t.dispatch.Out.TopKWeights, t.likelySlots)
		return
	}
	m.gemms.layOut(w, &m.Routed, &t.rows, &t.results, &t.ends, t.likelySlots)
	if t.likelySlots >= leastRowsToClaim*m.Routed.count() {
		m.gemmCounters = w.take("the GEMMs' counters", tensor.Int32, 1, 2)
		m.gemms.setCounters(&m.gemmCounters)
	}
}

func (m *Mega) check() error {
	s, y := &m.Sizes, &m.Sums
	if err := s.Check(); err != nil {
		return err
	}
	c := tensor.CheckOn(m.Inputs.Values.Device, "sym_buffer")
	c.Kind(y, tensor.BFloat16, 2)
	c.Dense(y, tensor.BFloat16, y.Size(-2), s.Hidden)
	c.AlignedRows(y)
	if y.Size(-2) > s.Tokens {
		c.Failf("%s has %d rows, but may have at most %d, the capacity of sym_buffer", y.Name, y.Size(-2), s.Tokens)
	}
	if limit := m.Routed.Swiglu.Limit; !(limit > 0) {
		c.Failf("activation_clamp is %v, but must be None or positive", limit)
	}
	m.checkExperts(&c, &m.Routed, s.Experts/s.Ranks, s.Intermediate, s.FP8)
	if !m.hasShared() {
		return cmp.Or(c.Err, m.Routed.Check())
	}
	fp8 := s.FP8 && m.Shared.Down.fp8()
	m.checkExperts(&c, &m.Shared, 1, max(1, m.Shared.GateUp.Values.Size(-2)/(2*s.Intermediate))*s.Intermediate, fp8)
	if s.FP8 && !fp8 {
		if !m.BF16Tokens.Present() {
			c.Failf("x_bf16 is None, but must be given for a bfloat16 shared expert beside FP8 tokens")
		}
		c.Shape(&m.BF16Tokens, tensor.BFloat16, y.Size(-2), s.Hidden)
	}
	return cmp.Or(c.Err, m.Routed.Check())
}

// checkExperts has the rules that Experts.Check does not know.
func (m *Mega) checkExperts(c *tensor.Check, e *Experts, count, intermediate int, fp8 bool) {
	dtype, perElement := tensor.BFloat16, e.GateUp.valuesPerElement()
	switch {
	case fp8 && e.GateUp.fp4():
		dtype = tensor.Int8
	case fp8:
		if v := &e.GateUp.Values; v.DType != tensor.E4M3 {
			c.Failf("%s has dtype %v, but must have dtype float8_e4m3fn, or int8 for MXFP4", v.Name, v.DType)
		}
		dtype = tensor.E4M3
	}
	c.Shape(&e.GateUp.Values, dtype, count, 2*intermediate, m.Sizes.Hidden/perElement)
	c.Shape(&e.Down.Values, dtype, count, m.Sizes.Hidden, intermediate/perElement)
	if !fp8 {
		return
	}
	scales := &e.GateUp.Scales
	c.Kind(&e.Down.Scales, scales.DType, 3)
	switch {
	case e.GateUp.hasExponents():
	case !m.hasFloatScales():
		c.Failf("%s has dtype %v, but must have dtype int32, as the x_sf of sym_buffer does", scales.Name, scales.DType)
	case !gemm.CanGateInterleavedOrFP4(scales.Device):
		c.Failf("%s has dtype %v, but block scales need a Hopper GPU or the CPU, and %v is neither", scales.Name, scales.DType, scales.Device)
	}
}
