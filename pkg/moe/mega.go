package moe

import (
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// megaTokenUnit is what callers expect a buffer's rows to be a multiple of.
const megaTokenUnit = 384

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

// MegaCall is what a user gives a call of Mega MoE. Its weights are BF16, or FP4 with an exponent for each 32 values.
type MegaCall struct {
	Sizes        MegaSizes
	Device       tensor.Device
	GateUp, Down Weights
	Limit        float32
	Sums         tensor.View
}

// Check names the first rule that the call breaks.
func (m *MegaCall) Check() error {
	s, y := &m.Sizes, &m.Sums
	_, capacity, err := s.Plan()
	if err != nil {
		return err
	}
	c := tensor.CheckOn(m.Device, "sym_buffer")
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

func (m *MegaCall) checkWeights(c *tensor.Check, w *Weights, rows, kSize int) {
	experts, v := m.Sizes.Experts/m.Sizes.Ranks, &w.Values
	if !m.Sizes.FP8 {
		c.Shape(v, tensor.BFloat16, experts, rows, kSize)
		return
	}
	c.Shape(v, tensor.Int8, experts, rows, kSize/2)
	if v.Stride(-1) != 1 {
		c.Failf("%s has strides %s, but the last must be 1, since FP4 values are paired along it", v.Name, tensor.List(v.Strides[:v.Dims]))
	}
	c.Shape(&w.Scales, tensor.Int32, experts, rows, kSize/scaleBlock)
}
