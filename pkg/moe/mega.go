package moe

import (
	"moego/pkg/ep"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

//python:export
const (
	megaTokenUnit = 384 // what callers expect a buffer's rows to be a multiple of
	megaCalls     = 2   // the dispatch and the combine
)

// MegaSizes are those of a buffer for Mega MoE.
type MegaSizes struct {
	Ranks, Experts, Tokens, TopK, Hidden, Intermediate int
	FP8                                                bool // rows, by FP4 weights
}

// Plan checks the sizes. It returns the rows of the buffer's inputs, and how many of them a call can send.
func (s *MegaSizes) Plan() (rows, capacity int, err error) {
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
	rows = tensor.Align(s.Tokens, megaTokenUnit)
	return rows, min(rows, ep.MaxCapacity), c.Err
}

// Mega is a call of Mega MoE: a dispatch, two GEMMs around an activation, and a combine. Its weights are BF16, or FP4
// with an exponent for each 32 values.
type Mega struct {
	Sizes        MegaSizes
	Inputs       ep.Rows // of the whole buffer, whose first rows are the call's
	GateUp, Down Weights
	Limit        float32
	Sums         tensor.View
	Counters     tensor.View // optional: gains each local expert's count
	Options

	first, second gemm.Problem
	activation    Activation
	copyRoom      tensor.View
}

// RunOn makes the call. A graph cannot know its peers' tokens, and so has room for their capacity.
func (m *Mega) RunOn(g *Group) error {
	return g.inPass(0, &m.Options, m.check(), func(s *steps) {
		c := &ep.Call{In: m.Inputs, CumulativeCounts: m.Counters, Stream: m.Stream}
		c.Handle.Capacity, c.Handle.Experts = m.Sizes.Tokens, m.Sizes.Experts
		for _, input := range []*tensor.View{&c.In.Values, &c.In.Scales, &c.In.TopKIdx, &c.In.TopKWeights} {
			input.Shape[0] = m.Sums.Size(-2)
		}
		t := &roundTrip{steps: s, dispatch: c}
		t.layOut = func(w *workspace) { m.layOut(w, t) }
		t.deliver(m.Sizes.Tokens)
		s.runGEMM(&m.first, &m.copyRoom, false)
		s.do(m.activation.Run)
		s.runGEMM(&m.second, &m.copyRoom, true)
		t.combine(ep.Reduction{}, m.Sums)
	})
}

func (m *Mega) layOut(w *workspace, t *roundTrip) {
	rows := t.results.Size(-2)
	gateUp := w.takeRows("the gates and ups", 0, rows, 2*m.Sizes.Intermediate)
	activations := w.takeRows("the activations", t.rows.Scales.DType, rows, m.Sizes.Intermediate)
	describeGEMM(&m.first, &t.rows, &m.GateUp, &gateUp.Values, &t.ends, rowAlignment, t.likelySlots)
	m.activation = Activation{GateUp: gateUp, Out: activations, Weights: t.dispatch.Out.TopKWeights, Ends: t.ends, Limit: m.Limit}
	describeGEMM(&m.second, &activations, &m.Down, &t.results, &t.ends, rowAlignment, t.likelySlots)
	for _, p := range []*gemm.Problem{&m.first, &m.second} {
		if m.Sizes.FP8 {
			p.Recipe, p.B.Shuffled = gemm.Recipe{1, 32, 1, 32}, true
		}
	}
	m.copyRoom = w.takeCopyRoom(&m.first, &m.second)
}

func (m *Mega) check() error {
	s, y := &m.Sizes, &m.Sums
	_, capacity, err := s.Plan()
	if err != nil {
		return err
	}
	c := tensor.CheckOn(m.Inputs.Values.Device, "sym_buffer")
	c.Kind(y, tensor.BFloat16, 2)
	c.Dense(y, tensor.BFloat16, y.Size(-2), s.Hidden)
	c.AlignedRows(y)
	if y.Size(-2) > capacity {
		c.Failf("%s has %d rows, but may have at most %d, the capacity of sym_buffer", y.Name, y.Size(-2), capacity)
	}
	m.checkWeights(&c, &m.GateUp, 2*s.Intermediate, s.Hidden)
	m.checkWeights(&c, &m.Down, s.Hidden, s.Intermediate)
	if !(m.Limit > 0) {
		c.Failf("activation_clamp is %v, but must be None or positive", m.Limit)
	}
	return c.Err
}

func (m *Mega) checkWeights(c *tensor.Check, w *Weights, rows, kSize int) {
	experts, v := m.Sizes.Experts/m.Sizes.Ranks, &w.Values
	if !m.Sizes.FP8 {
		c.Shape(v, tensor.BFloat16, experts, rows, kSize)
		return
	}
	c.Shape(v, tensor.Int8, experts, rows, kSize/2)
	checkFP4Weights(c, w)
}
