package ep

import (
	"cmp"
	"math"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

func (b *Buffer) planCombine(check *tensor.Check, c *Call) {
	s := &c.Shape
	r := c.Reduction
	mayReduce, mayWeigh := !c.IsPadded() && c.Flow == Slots, r.OnRanks && c.IsExpanded()
	if r != (Reduction{}) && !mayReduce || r.Weighs && !mayWeigh {
		check.Failf("the reduction is %+v, but only packed rows through slots have one, and only experts' rows OnRanks are weighed", r)
	}
	c.Reduction.OnIslands = c.Reduction.OnIslands && c.Reduction.OnRanks && b.internode != nil
	if c.IsPadded() {
		s.Hidden, c.Handle.Alignment = c.Handle.Hidden, 1
		checkRowSize(check, c, s.Hidden, 2*s.Hidden)
	} else {
		checkMatrix(check, c, tensor.BFloat16)
	}
	c.Row = Plain.Row(s.Hidden)
	if c.Flow == Rings {
		b.planRingCombine(check, c)
	} else {
		b.planSlotCombine(check, c)
	}
	for _, matrix := range []*tensor.View{&c.Biases[0], &c.Biases[1], &c.Out.Values} {
		if matrix.Present() {
			check.Dense(matrix, tensor.BFloat16, s.Tokens, s.Hidden)
			check.AlignedRows(matrix)
		}
	}
}

func (b *Buffer) planRingCombine(check *tensor.Check, c *Call) {
	s, rows := &c.Shape, c.Handle.SourceTokens.Size(-1)
	s.Tokens = c.Handle.Positions.Size(-2)
	check.Shape(&c.In.Values, tensor.BFloat16, rows, s.Hidden)
	b.checkRouting(check, c)
	if weights := &c.In.TopKWeights; weights.Present() {
		s.TopK = weights.Size(-1)
		check.Range("top-k, the last size of topk_weights,", s.TopK, 1, protocol.MaxTopK)
		check.Dense(weights, tensor.Float32, rows, s.TopK)
	}
	b.fitRings(check, c)
}

func (b *Buffer) planSlotCombine(check *tensor.Check, c *Call) {
	if b.checkSlotSizes(check, c); check.Err != nil {
		return
	}
	s, in, rows := c.Shape, &c.In, cmp.Or(c.Room, c.HandleRows())
	if !c.IsPadded() {
		check.Shape(&in.Values, tensor.BFloat16, rows, s.Hidden)
	}
	switch {
	case c.IsPadded():
		check.Dense(&in.Values, tensor.BFloat16, s.LocalExperts(), rows, s.Hidden)
		check.AlignedRows(&in.Values)
		check.Dense(&in.TopKIdx, tensor.Int64, s.Tokens, s.TopK)
		check.Dense(&in.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
		checkProgress(check, c)
	case !in.TopKWeights.Present() && !c.Reduction.Weighs:
	case c.IsExpanded():
		check.Dense(&in.TopKWeights, tensor.Float32, rows)
	default:
		check.Dense(&in.TopKWeights, tensor.Float32, rows, s.TopK)
	}
	b.checkRecord(check, c)
	b.checkSlotsFit(check, c, b.combineBytes(s, c.Partials()))

	var needs protocol.Needs
	c.Slots, needs = b.areas.CombineSlots(s, c.Partials(), 1)
	if check.Err == nil && b.mayStream(c) {
		c.Rings = c.RingsInArea(b.areas, needs)
	}
}

func checkProgress(check *tensor.Check, c *Call) {
	p := &c.Progress
	switch {
	case !p.Present():
		return
	case p.TileRows == 0:
		check.Range("src_signal_expect_value", p.Finished, math.MinInt32, math.MaxUint32)
	default:
		check.Range("block_m", p.TileRows, 1, math.MaxInt32)
		check.Range("threshold", p.Finished, 1, math.MaxInt32)
	}
	check.Range("num_sms", p.SMs, 0, math.MaxInt32)
	if check.Err != nil {
		return
	}
	dtype := tensor.Int32
	if p.Signals.DType == tensor.Uint32 {
		dtype = tensor.Uint32
	}
	check.Dense(&p.Signals, dtype, p.Signals.Shape[:p.Signals.Dims]...)
	_, tiles := p.Tiles(c.Shape)
	if needed := c.Shape.LocalExperts() * tiles; p.Signals.Count() < needed {
		check.Failf("%s has %d elements, but must have at least %d, %d for each local expert", p.Signals.Name, p.Signals.Count(), needed, tiles)
	}
}

func (b *Buffer) describeSums(c *Call, outputs []*tensor.View) []*tensor.View {
	if !c.Out.Values.Present() {
		outputs = b.describe(outputs, &c.Out.Values, "values", tensor.BFloat16, c.Shape.Tokens, c.Shape.Hidden)
	}
	if c.ReturnsWeights() {
		outputs = b.describe(outputs, &c.Out.TopKWeights, "weights", tensor.Float32, c.Shape.Tokens, c.Shape.TopK)
	}
	return outputs
}
