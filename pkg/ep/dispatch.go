package ep

import (
	"math"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/nvfp4"
	"moego/pkg/scale"
	"moego/pkg/tensor"
)

func (b *Buffer) planDispatch(check *tensor.Check, c *Call) {
	checkTokens(check, c)
	if c.Flow == Rings {
		b.planThroughRings(check, c)
	} else {
		b.planThroughSlots(check, c)
	}
	if !c.IsPadded() {
		c.Nonce = b.nonce
	}
}

// checkTokens checks a dispatch's values and scales, and describes them as they travel.
func checkTokens(check *tensor.Check, c *Call) {
	x, scales := &c.In.Values, &c.In.Scales
	if c.Format != Plain && scales.Present() {
		check.Failf("x is a tuple, but with use_fp8 must be one bfloat16 tensor")
	}
	if c.Format == Plain && !c.IsPadded() {
		checkMatrix(check, c, x.DType)
		c.Row = protocol.PlainRow(x.Size(-1)*x.DType.Bytes(), checkScales(check, c), x.DType, scales.DType)
		return
	}
	checkMatrix(check, c, tensor.BFloat16)
	c.Row = c.Format.Row(c.Shape.Hidden)
	// Rows must be whole vectors, and in NVFP4 have whole words of scales.
	switch {
	case !c.IsPadded() && c.Format != FP8:
		check.Failf("rows that are not padded can be cast only to plain FP8")
	case c.Format.IsNVFP4():
		check.Multiple("with use_nvfp4, the last size of x", c.Shape.Hidden, nvfp4.GroupChannels)
		nvfp4.CheckGlobalScale(check, &c.GlobalScale)
	case c.Format != Plain:
		check.Multiple("with use_fp8, the last size of x", c.Shape.Hidden, tensor.VectorBytes)
	}
}

// checkScales returns the words of a row's.
func checkScales(check *tensor.Check, c *Call) int {
	scales := &c.In.Scales
	if !scales.Present() {
		return 0
	}
	words := scales.Size(-1)
	if c.Flow == Rings && scales.DType != tensor.Int32 {
		check.Kind(scales, tensor.Float32, 2)
	}
	if scales.DType.Bytes() != 4 {
		check.Failf("%s has dtype %v, but must have one of 4 bytes", scales.Name, scales.DType)
	}
	check.Shape(scales, scales.DType, c.In.Values.Size(-2), words)
	check.Range("the last size of x[1]", words, 1, 1<<15)
	if c.Flow == Slots {
		check.Range("the last size of x[1]", words, 0, protocol.MaxScaleWords)
	}
	return words
}

func (b *Buffer) planThroughSlots(check *tensor.Check, c *Call) {
	in, h, s := &c.In, &c.Handle, &c.Shape
	if !c.Repeats {
		check.Kind(&in.TopKIdx, tensor.Int64, 2)
		h.Hidden, h.Tokens, h.TopK = s.Hidden, in.TopKIdx.Size(-2), in.TopKIdx.Size(-1)
	}
	if c.IsPadded() {
		h.Tokens, h.Alignment, c.ColumnMajorScales = in.Values.Size(-2), 1, true
	}
	if b.checkSlotSizes(check, c); check.Err != nil {
		return
	}
	if c.Repeats {
		b.checkRecord(check, c)
		in.TopKIdx = tensor.Describe("handle.topk_idx", b.Device, tensor.Int64, s.Tokens, s.TopK)
		in.TopKIdx.Data = h.Record.Data // where its copy is
	}
	check.Dense(&in.TopKIdx, tensor.Int64, s.Tokens, s.TopK)
	if in.Values.Size(-2) != s.Tokens {
		check.Failf("x has %d rows, but must have one for each of the %d of %s", in.Values.Size(-2), s.Tokens, in.TopKIdx.Name)
	}
	if in.TopKWeights.Present() {
		check.Dense(&in.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
	}
	if c.CumulativeCounts.Present() {
		check.Dense(&c.CumulativeCounts, tensor.Int32, s.LocalExperts())
	}

	var needs protocol.Needs
	c.Slots, needs = b.areas.DispatchSlots(*s, c.Row, c.IsPadded())
	needed := needs.MemoryBytes()
	if c.IsPadded() { // whose combine has a known size
		needed = max(needed, b.combineBytes(*s, protocol.Partials{Padded: true}))
	}
	b.checkSlotsFit(check, c, needed)
	if check.Err == nil && b.mayStream(c) {
		c.Rings = c.RingsInArea(b.areas, needs)
	}
	if c.Room == 0 && !c.WaitsForCounts {
		c.Room = c.HandleRows()
	}
	check.Range("the number of rows received", c.Room, 0, math.MaxInt32/2)
}

func (b *Buffer) planThroughRings(check *tensor.Check, c *Call) {
	in, s := &c.In, &c.Shape
	s.Tokens = in.Values.Size(-2)
	check.Range("the number of tokens", s.Tokens, 0, protocol.MaxTokens)
	if !c.Repeats {
		s.Experts = c.ExpertCounts.Size(-1)
		check.Dense(&c.InRank, tensor.Bool, s.Tokens, b.Ranks)
		check.Dense(&c.ExpertCounts, tensor.Int32, s.Experts)
		b.checkExperts(check, "the length of num_tokens_per_expert", s.Experts)
		check.Range("the call's tag", c.Tag, 0, MaxTag)
	}
	if in.TopKIdx.Present() != in.TopKWeights.Present() || in.TopKIdx.Present() && c.Repeats {
		check.Failf("topk_idx and topk_weights must be given together, and only without a handle")
	} else if in.TopKIdx.Present() {
		s.TopK = in.TopKIdx.Size(-1)
		checkTopK(check, s.TopK)
		check.Dense(&in.TopKIdx, tensor.Int64, s.Tokens, s.TopK)
		check.Dense(&in.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
	}
	b.fitRings(check, c)
	if c.Repeats {
		b.checkRouting(check, c)
		c.Room = c.Handle.SourceTokens.Size(-1)
	}
}

// describe makes a view a contiguous output that needs memory.
func (b *Buffer) describe(outputs []*tensor.View, v *tensor.View, name string, dtype tensor.DType, shape ...int) []*tensor.View {
	*v = tensor.Describe(name, b.Device, dtype, shape...)
	return append(outputs, v)
}

// describeDispatch has the handle, and the rows unless they are to fit the counts.
func (b *Buffer) describeDispatch(c *Call, outputs []*tensor.View) []*tensor.View {
	h := &c.Handle
	switch {
	case c.Repeats:
	case c.Flow == Rings:
		places, counts := b.routingSizes()
		outputs = b.describe(outputs, &h.SourceEnds, "source_ends", tensor.Int32, b.Ranks, b.Ranks)
		outputs = b.describe(outputs, &h.Sent, "sent", tensor.Int32, counts, 1)
		outputs = b.describe(outputs, &h.DispatchID, "dispatch_id", tensor.Int32, b.Ranks, 1)
		outputs = b.describe(outputs, &h.Positions, "positions", tensor.Int32, c.Shape.Tokens, places)
	default:
		h.Counted = c.WaitsForCounts
		_, words := protocol.ArraysOf(c, len(b.slotIslands.ForwardedRanks), protocol.Offset)
		outputs = b.describe(outputs, &h.Record, "record", tensor.Int32, words)
	}
	if c.WaitsForCounts {
		return outputs
	}
	return b.describeRows(c, outputs)
}

// describeCounted follows the call's Totals.
func (b *Buffer) describeCounted(c *Call, mostTokens int) (outputs []*tensor.View) {
	h := &c.Handle
	h.Arrivals, h.ExpandedRows, h.MostTokens = c.Totals[0], 0, mostTokens
	if c.Flow == Slots {
		for _, rows := range c.Totals[1:] {
			h.ExpandedRows += tensor.Align(rows, h.Alignment)
		}
		outputs = b.describe(outputs, &h.Routes, "routes", tensor.Int32, h.Arrivals, protocol.RouteColumns+c.Shape.TopK)
	}
	c.Room = c.HandleRows()
	return b.describeRows(c, outputs)
}

func (b *Buffer) describeRows(c *Call, outputs []*tensor.View) []*tensor.View {
	s, out := &c.Shape, &c.Out
	outputs = b.describeValues(c, outputs)
	switch {
	case c.IsPadded():
		return b.describe(outputs, &c.Counts, "counts", tensor.Int32, s.LocalExperts())
	case c.IsExpanded() && c.In.TopKWeights.Present():
		return b.describe(outputs, &out.TopKWeights, "weights", tensor.Float32, c.Room)
	case c.IsExpanded():
		return outputs
	}
	if s.TopK > 0 {
		outputs = b.describe(outputs, &out.TopKIdx, "topk_idx", tensor.Int64, c.Room, s.TopK)
	}
	if c.In.TopKWeights.Present() {
		outputs = b.describe(outputs, &out.TopKWeights, "weights", tensor.Float32, c.Room, s.TopK)
	}
	if c.Flow == Rings && !c.Repeats {
		outputs = b.describe(outputs, &c.Handle.SourceTokens, "source_tokens", tensor.Int32, c.Room)
	}
	return outputs
}

// describeValues appends the rows' values, and their scales if they have any.
func (b *Buffer) describeValues(c *Call, outputs []*tensor.View) []*tensor.View {
	s, out := &c.Shape, &c.Out
	if c.Format.IsNVFP4() {
		out.Values, out.Scales = c.NVFP4Layout().Describe(b.Device)
		return append(outputs, &out.Values, &out.Scales)
	}
	words, dtype, pitch := c.Row.ScaleWords, c.Row.ScalesDType, scale.Pitch(c.Room)
	if c.Format == FP8PackedExponents {
		words, dtype = tensor.CeilDiv(words, 4), tensor.Int32
	}
	// Only padded rows have the first dimension.
	shape, scalesShape, strides := []int{s.LocalExperts(), c.Room, s.Hidden}, []int{s.LocalExperts(), c.Room, words}, []int{words * pitch, 1, pitch}
	if !c.IsPadded() {
		shape, scalesShape, strides = shape[1:], scalesShape[1:], strides[1:]
	}
	outputs = b.describe(outputs, &out.Values, "values", c.Row.DType, shape...)
	if words > 0 {
		outputs = b.describe(outputs, &out.Scales, "scales", dtype, scalesShape...)
	}
	if c.ColumnMajorScales {
		out.Scales = out.Scales.WithStrides(strides...)
	}
	return outputs
}

// DescribeHandle returns the word of its Record at which each array starts, for a dispatch through slots on some ranks. It
// sets the handle's worst case unless that has been counted. It needs no buffer, which a handle may outlive.
func DescribeHandle(c *Call, ranks int) protocol.Arrays[int] {
	h := &c.Handle
	c.Shape.Ranks, c.Shape.Capacity, c.Shape.Experts, c.Shape.Tokens, c.Shape.TopK = ranks, h.Capacity, h.Experts, h.Tokens, h.TopK
	h.AssumeWorstCase(c.Shape)
	starts, _ := protocol.ArraysOf(c, 0, protocol.Offset)
	return starts
}

// PlanDestinations checks the TopKIdx and the Experts, and describes the rest.
func (b *Buffer) PlanDestinations(d *Destinations) (outputs []*tensor.View, err error) {
	check, ids := tensor.CheckOn(b.Device, "the buffer"), &d.TopKIdx
	check.Kind(ids, tensor.Int64, 2)
	check.Dense(ids, tensor.Int64, ids.Size(-2), ids.Size(-1))
	check.Range("the number of tokens", ids.Size(-2), 0, protocol.MaxTokens)
	checkTopK(&check, ids.Size(-1))
	b.checkExperts(&check, "num_experts", d.Experts)
	outputs = b.describe(outputs, &d.RankCounts, "rank_counts", tensor.Int32, b.Ranks)
	outputs = b.describe(outputs, &d.ExpertCounts, "expert_counts", tensor.Int32, d.Experts)
	outputs = b.describe(outputs, &d.InRank, "in_rank", tensor.Bool, ids.Size(-2), b.Ranks)
	if b.internode != nil {
		outputs = b.describe(outputs, &d.IslandCounts, "island_counts", tensor.Int32, b.islands.Count())
	}
	return outputs, check.Err
}

// CountDestinations fills in the outputs of PlanDestinations. It is local, and so is no call.
func (b *Buffer) CountDestinations(d *Destinations, stream cuda.Stream) error {
	return b.locked(func() error { return b.device.CountDestinations(d, stream) })
}
