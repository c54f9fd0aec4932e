package ep

import (
	"cmp"
	"errors"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Destinations is what each rank works out alone before a dispatch: where its tokens go.
type Destinations struct {
	TopKIdx                          tensor.View
	Experts                          int
	RankCounts, ExpertCounts, InRank tensor.View
	IslandCounts                     tensor.View // optional
}

// Routing is what a dispatch leaves for later calls. See Routing in rings.cuh.
type Routing struct {
	Ends, DispatchID, Positions tensor.View

	// Across islands only: what Route wrote to NormalDispatch.Sent, and the Kept buffer of the dispatch that followed.
	Sent, Forwarded tensor.View
}

// Rows is a matrix of rows and what goes with each. All but Values are optional.
type Rows struct{ Values, Scales, TopKIdx, TopKWeights tensor.View }

// NormalDispatch sends each token once to each rank that has one of its experts, through the rings.
type NormalDispatch struct {
	Tokens  Rows
	CastFP8 bool
	Routing Routing
	SMs     int // a hint

	// Present unless Routing comes from an earlier dispatch.
	InRank, ExpertCounts, Sent tensor.View

	Received     Rows
	SourceTokens tensor.View // optional
}

// NormalCombine returns rows through the rings, and sums them.
type NormalCombine struct {
	Results, Sums Rows // values and weights only
	Biases        [2]tensor.View
	Routing       Routing
	SMs           int
}

// rowSpec is what the ranks must agree on about the rows of a normal-mode call or an elastic dispatch.
type rowSpec struct {
	rowBytes, scaleWords int
	rings                ringLayout
	dtype                tensor.DType
	intScales            bool
	nonce                uint16
}

func (b *Buffer) checkExperts(c *tensor.Check, name string, experts int) {
	c.Range(name, experts, 1, MaxExperts)
	if experts%b.Ranks != 0 {
		c.Failf("%s is %d, but must be a multiple of the number of ranks, %d", name, experts, b.Ranks)
	}
}

// CheckTopKIdx checks the inputs of CountDestinations.
func (b *Buffer) CheckTopKIdx(topKIdx *tensor.View, experts int) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Kind(topKIdx, tensor.Int64, 2)
	c.Dense(topKIdx, tensor.Int64, topKIdx.Size(-2), topKIdx.Size(-1))
	c.Range("the number of tokens", topKIdx.Size(-2), 0, MaxTokens)
	c.Range("top-k, the last size of topk_idx,", topKIdx.Size(-1), 1, MaxTopK)
	b.checkExperts(&c, "num_experts", experts)
	return c.Err
}

// CountDestinations fills in the counts and the mask. It is local, and so is no call.
func (b *Buffer) CountDestinations(destinations *Destinations, stream cuda.Stream) error {
	if err := b.CheckTopKIdx(&destinations.TopKIdx, destinations.Experts); err != nil {
		return err
	}
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Dense(&destinations.RankCounts, tensor.Int32, b.Ranks)
	c.Dense(&destinations.ExpertCounts, tensor.Int32, destinations.Experts)
	if destinations.IslandCounts.Present() {
		c.Dense(&destinations.IslandCounts, tensor.Int32, b.Islands())
	}
	c.Dense(&destinations.InRank, tensor.Bool, destinations.TopKIdx.Size(-2), b.Ranks)
	if c.Err != nil {
		return c.Err
	}
	return b.locked(func() error { return b.backend.countDestinations(destinations, stream) })
}

func (b *Buffer) checkValues(c *tensor.Check, v *tensor.View, dtype tensor.DType) (rowBytes int) {
	c.Kind(v, dtype, 2)
	c.Dense(v, dtype, v.Size(-2), v.Size(-1))
	rowBytes = v.Size(-1) * dtype.Bytes()
	c.Range("the size in bytes of a row of x", rowBytes, tensor.VectorBytes, MaxRowBytes)
	c.Multiple("the size in bytes of a row of x", rowBytes, tensor.VectorBytes)
	c.AlignedRows(v)
	return rowBytes
}

func checkScales(c *tensor.Check, scales *tensor.View, rows, words int) {
	if scales.DType.Bytes() != 4 {
		c.Failf("%s has dtype %v, but must have one of 4 bytes", scales.Name, scales.DType)
	}
	c.Shape(scales, scales.DType, rows, words)
}

// checkTokens checks a dispatch's values and scales, and describes them as they travel.
func (b *Buffer) checkTokens(c *tensor.Check, t *Rows, castsFP8 bool) rowSpec {
	hidden := t.Values.Size(-1)
	rows := rowSpec{rowBytes: b.checkValues(c, &t.Values, t.Values.DType), dtype: t.Values.DType, nonce: b.nonce}
	switch {
	case castsFP8 && t.Scales.Present():
		c.Failf("x is a tuple, but with use_fp8 must be one bfloat16 tensor")
	case castsFP8:
		c.Kind(&t.Values, tensor.BFloat16, 2)
		FP8.checkHidden(c, hidden)
		rows.rowBytes, rows.scaleWords, rows.dtype = hidden, tensor.CeilDiv(hidden, scaleBlock), tensor.E4M3
	case t.Scales.Present():
		rows.scaleWords, rows.intScales = t.Scales.Size(-1), t.Scales.DType != tensor.Float32
		checkScales(c, &t.Scales, t.Values.Size(-2), rows.scaleWords)
		c.Range("the last size of x[1]", rows.scaleWords, 1, 1<<15)
	}
	return rows
}

func checkBiases(c *tensor.Check, biases *[2]tensor.View, s Shape) {
	for i := range biases {
		if bias := &biases[i]; bias.Present() {
			c.Dense(bias, tensor.BFloat16, s.Tokens, s.Hidden)
			c.AlignedRows(bias)
		}
	}
}

// RoutingSizes returns the columns of Routing.Positions, which are ranks or else islands, and the rows of Routing.Sent.
func (b *Buffer) RoutingSizes() (places, counts int) {
	if b.internode == nil {
		return b.Ranks, b.Ranks
	}
	return b.Islands(), b.Ranks + b.Islands()
}

func (b *Buffer) checkRouting(c *tensor.Check, r *Routing, tokens int, complete bool) {
	places, counts := b.RoutingSizes()
	if complete && (b.internode != nil) != r.Forwarded.Present() {
		c.Failf("handle comes from ranks that were on other hosts than this buffer's")
	} else if complete && b.internode != nil {
		c.Dense(&r.Sent, tensor.Int32, counts, 1)
		c.Dense(&r.Forwarded, tensor.Uint8, r.Forwarded.Count())
	}
	c.Range("the number of tokens", tokens, 0, MaxTokens)
	c.Dense(&r.Ends, tensor.Int32, b.Ranks, b.Ranks)
	c.Dense(&r.DispatchID, tensor.Int32, b.Ranks, 1)
	c.Dense(&r.Positions, tensor.Int32, tokens, places)
}

func (b *Buffer) fitRings(c *tensor.Check, rowBytes, words int) ringLayout {
	if c.Err != nil {
		return ringLayout{}
	}
	ranks := len(b.islands.localPeers)
	rings := ringsIn(b.ringsAt, b.RingBytes, ranks, rowBytes, words)
	if rings.depth == 0 {
		c.Failf("num_nvl_bytes is %d, but must be at least %d for rows of %d bytes on %d ranks: see "+
			"Config.get_nvl_buffer_size_hint", b.RingBytes, ringSignalBytes(ranks)+ranks*rings.slotBytes, rowBytes, ranks)
	}
	return rings
}

// planNormalDispatch checks all of a dispatch's inputs that the user gives, apart from a handle.
func (b *Buffer) planNormalDispatch(c *tensor.Check, s *NormalDispatch) (shape Shape, rows rowSpec) {
	t := &s.Tokens
	shape = Shape{Ranks: b.Ranks, Tokens: t.Values.Size(-2), Hidden: t.Values.Size(-1)}
	c.Range("the number of tokens", shape.Tokens, 0, MaxTokens)
	if t.Scales.Present() && t.Scales.DType != tensor.Int32 {
		c.Kind(&t.Scales, tensor.Float32, 2)
	}
	rows = b.checkTokens(c, t, s.CastFP8)
	if s.InRank.Present() {
		shape.Experts = s.ExpertCounts.Size(-1)
		c.Dense(&s.InRank, tensor.Bool, shape.Tokens, b.Ranks)
		c.Dense(&s.ExpertCounts, tensor.Int32, shape.Experts)
		b.checkExperts(c, "the length of num_tokens_per_expert", shape.Experts)
	}
	if t.TopKIdx.Present() != t.TopKWeights.Present() || t.TopKIdx.Present() && !s.InRank.Present() {
		c.Failf("topk_idx and topk_weights must be given together, and only without a handle")
	} else if t.TopKIdx.Present() {
		shape.TopK = t.TopKIdx.Size(-1)
		c.Range("top-k, the last size of topk_idx,", shape.TopK, 1, MaxTopK)
		c.Dense(&t.TopKIdx, tensor.Int64, shape.Tokens, shape.TopK)
		c.Dense(&t.TopKWeights, tensor.Float32, shape.Tokens, shape.TopK)
	}
	rows.rings = b.fitRings(c, rows.rowBytes, rows.scaleWords+2*shape.TopK+1)
	return shape, rows
}

// CheckNormalDispatch checks a dispatch's inputs, so that its outputs can be sized from them.
func (b *Buffer) CheckNormalDispatch(s *NormalDispatch) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	b.planNormalDispatch(&c, s)
	return c.Err
}

// Route starts a dispatch that has no handle: the ranks fill in its Routing together. NormalDispatch must follow, once
// Totals has said how many rows will come or with room for the worst case.
func (b *Buffer) Route(s *NormalDispatch, stream cuda.Stream) (Started, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	shape, rows := b.planNormalDispatch(&c, s)
	b.checkRouting(&c, &s.Routing, shape.Tokens, false)
	_, counts := b.RoutingSizes()
	c.Dense(&s.Sent, tensor.Int32, counts, 1)
	if c.Err != nil {
		return Started{}, c.Err
	}
	s.Routing.Sent = s.Sent
	return b.start(false, func() {
		b.current = call{kind: routeKind, shape: shape, rows: rows, stream: stream, normalDispatch: *s}
		b.mostTokens = max(b.mostTokens, shape.Tokens)
	})
}

// Totals returns the rows that the last Route or Counting phase will deliver, and then each local expert's tokens. It
// waits for a moment at most, and returns nil if they are not known yet. It also reports the fault of a Counting phase
// or a Barrier.
func (b *Buffer) Totals() (totals []int32, err error) {
	err = b.locked(func() error {
		if b.current.kind != routeKind && !b.current.reportsCounts || b.pending {
			return errors.New("no dispatch has just been routed")
		}
		totals, err = b.backend.totals(&b.current)
		if totals == nil {
			return err
		}
		if totals[0] >= 0 {
			b.noteRoute()
			return err
		}
		return cmp.Or(b.currentFault(), errors.New("the call failed, and another thread has been told why"))
	})
	return totals, err
}

// noteRoute follows the totals. If they are those of a faultless Route, any fault by now is an earlier call's.
func (b *Buffer) noteRoute() {
	if b.current.kind != routeKind || b.internode != nil || b.backend.mostTokens() < 0 {
		return
	}
	b.mostTokens = max(b.mostTokens, b.backend.mostTokens())
	if b.pass != nil && b.earlier == nil && !b.backend.faults().lost() {
		b.earlier = b.fault()
		b.holdEarlierFault()
	}
}

// MostTokens is the most tokens that a rank has had in a Route. A peer's count once the Totals have been read, up to
// 32,767, and only on one island: across islands normal mode cannot be captured, so nothing needs them.
func (b *Buffer) MostTokens() (most int, err error) {
	err = b.locked(func() error { most = b.mostTokens; return nil })
	return most, err
}

// NormalDispatch moves a dispatch's rows: as the second half of the call that Route began, or else as a call of its
// own.
func (b *Buffer) NormalDispatch(s *NormalDispatch, stream cuda.Stream) (Started, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	shape, rows := b.planNormalDispatch(&c, s)
	b.checkRouting(&c, &s.Routing, shape.Tokens, !s.InRank.Present())
	out, capacity := &s.Received, s.Received.Values.Size(-2)
	c.Dense(&out.Values, rows.dtype, capacity, shape.Hidden)
	c.Range("the number of rows received", capacity, 0, MaxRanks*MaxTokens)
	if rows.scaleWords > 0 {
		c.Dense(&out.Scales, out.Scales.DType, capacity, rows.scaleWords)
	}
	if shape.TopK > 0 {
		c.Dense(&out.TopKIdx, tensor.Int64, capacity, shape.TopK)
		c.Dense(&out.TopKWeights, tensor.Float32, capacity, shape.TopK)
	}
	if s.SourceTokens.Present() {
		c.Dense(&s.SourceTokens, tensor.Int32, capacity)
	}
	if c.Err != nil {
		return Started{}, c.Err
	}
	return b.start(false, func() {
		b.current = call{kind: normalDispatchKind, continues: s.InRank.Present(), shape: shape, rows: rows, stream: stream, normalDispatch: *s}
	})
}

func (b *Buffer) planNormalCombine(c *tensor.Check, g *NormalCombine, receivedRows int) (shape Shape, rows rowSpec) {
	x := &g.Results.Values
	shape = Shape{Ranks: b.Ranks, Tokens: g.Routing.Positions.Size(-2), Hidden: x.Size(-1)}
	rows.rowBytes = b.checkValues(c, x, tensor.BFloat16)
	c.Shape(x, tensor.BFloat16, receivedRows, shape.Hidden)
	b.checkRouting(c, &g.Routing, shape.Tokens, true)
	if weights := &g.Results.TopKWeights; weights.Present() {
		shape.TopK = weights.Size(-1)
		c.Range("top-k, the last size of topk_weights,", shape.TopK, 1, MaxTopK)
		c.Dense(weights, tensor.Float32, receivedRows, shape.TopK)
	}
	checkBiases(c, &g.Biases, shape)
	rows.rings = b.fitRings(c, rows.rowBytes, shape.TopK)
	return shape, rows
}

// CheckNormalCombine checks a combine's inputs against the number of rows that its dispatch returned.
func (b *Buffer) CheckNormalCombine(g *NormalCombine, receivedRows int) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	b.planNormalCombine(&c, g, receivedRows)
	return c.Err
}

// NormalCombine returns rows to their tokens, and sums them.
func (b *Buffer) NormalCombine(g *NormalCombine, stream cuda.Stream) (Started, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	shape, rows := b.planNormalCombine(&c, g, g.Results.Values.Size(-2))
	c.Dense(&g.Sums.Values, tensor.BFloat16, shape.Tokens, shape.Hidden)
	if shape.TopK > 0 {
		c.Dense(&g.Sums.TopKWeights, tensor.Float32, shape.Tokens, shape.TopK)
	}
	if c.Err != nil {
		return Started{}, c.Err
	}
	return b.start(false, func() {
		b.current = call{kind: normalCombineKind, shape: shape, rows: rows, stream: stream, normalCombine: *g}
	})
}
