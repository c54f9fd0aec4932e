package ep

import (
	"moego/pkg/cuda"
	"moego/pkg/nvfp4"
	"moego/pkg/tensor"
)

// Tokens is what a dispatch is asked to send.
type Tokens struct {
	X, TopKIdx        tensor.View
	Capacity, Experts int
	Format            Format
	GlobalScale       tensor.View // under NVFP4; read on the buffer's device only

	// Optional statistics, which the call adds to.
	CumulativeCounts, WaitTimes tensor.View
}

// Delivery is where a dispatch writes. Shape's methods give the sizes.
type Delivery struct {
	Rows, Scales tensor.View
	Counts       tensor.View // of each local expert's rows
	SourceTokens tensor.View // each row's index on its source rank
	Runs         tensor.View // first row << 32 | count, for each local expert and source rank
	Routes       tensor.View
}

// SplitRecord fills in a Delivery's Runs, SourceTokens and Routes from a record of RecordWords.
func (b *Buffer) SplitRecord(record *tensor.View, s Shape, d *Delivery) error {
	s.Ranks = b.Ranks
	c := tensor.CheckOn(b.Device, "the buffer")
	s.check(&c)
	c.Dense(record, tensor.Int32, s.RecordWords())
	if c.Err != nil {
		return c.Err
	}
	d.Runs = record.Matrix(record.Data, s.LocalExperts(), s.Ranks, s.Ranks)
	d.Runs.DType = tensor.Int64
	d.SourceTokens = record.Matrix(record.At(0, 0, 2*s.Experts), s.LocalExperts(), s.ExpertRows(), s.ExpertRows())
	d.Routes = *record
	d.Routes.Data, d.Routes.Shape[0] = record.At(0, 0, s.RecordWords()-s.RouteWords()), s.RouteWords()
	return nil
}

// Results is what a combine is asked to send back and sum.
type Results struct {
	Dispatched              Shape
	Routes                  tensor.View
	X, TopKIdx, TopKWeights tensor.View
	Out, WaitTimes          tensor.View   // the second is optional
	ZeroCopy                tensor.View   // if present, it is read instead of X
	Progress                *TileProgress // optional
}

// call is a checked dispatch, combine, barrier or refusal.
type call struct {
	kind    kind
	caller  Caller
	shape   Shape
	format  Format
	layout  layout
	stream  cuda.Stream
	capture uint64 // that a split call's send went into

	tokens   Tokens
	delivery Delivery
	results  Results

	// ordered says that the last call was this combine's dispatch, which its stream must have waited for. So it need not
	// wait for the rest of that stream's work, which includes the GEMM that it is to overlap.
	ordered bool

	refusesNormal bool // a refusal stands in for a normal-mode call

	rows           rowSpec
	continues      bool // a Route, or a Counting phase, has begun this call
	normalDispatch NormalDispatch
	normalCombine  NormalCombine
	// Present only across islands. For a normal dispatch it has the tokens, as rows of bytes that each start with a
	// whole slot. For an elastic combine it has the messages with the partial sums.
	packed tensor.View

	elasticDispatch *ElasticDispatch
	elasticCombine  *ElasticCombine
	reduction       reduction
	reportsCounts   bool // the call ends with Totals
}

func (c *call) routing() *Routing {
	if c.kind == normalCombineKind {
		return &c.normalCombine.Routing
	}
	return &c.normalDispatch.Routing
}

func (c *call) handle() *Handle {
	if c.elasticCombine != nil {
		return &c.elasticCombine.Handle
	}
	return &c.elasticDispatch.Handle
}

// dispatchIDAddress is where the call's handle says which dispatch it comes from, or 0 if the call has no handle.
func (c *call) dispatchIDAddress(m *islands) uint64 {
	switch c.kind {
	case elasticRepeatKind, elasticCombineKind:
		return c.handle().Record.Address() + uint64(4*m.recordOf(c.shape).dispatchIDAt)
	case combineKind:
		return c.results.Routes.Address() + uint64(4*(c.shape.RouteWords()-1))
	case normalDispatchKind, normalCombineKind:
		return c.routing().DispatchID.Address()
	}
	return 0
}

// overwritesItsInput says that a combine must have sent all its rows before it writes any sum.
func (c *call) overwritesItsInput() bool {
	return c.kind == combineKind && c.results.Out.MayOverlap(&c.results.X)
}

func (c *call) waitTimes() *tensor.View {
	if c.kind == combineKind {
		return &c.results.WaitTimes
	}
	return &c.tokens.WaitTimes
}

func (c *call) sms() int {
	switch {
	case c.elasticDispatch != nil:
		return c.elasticDispatch.SMs
	case c.elasticCombine != nil:
		return c.elasticCombine.SMs
	}
	return max(c.normalDispatch.SMs, c.normalCombine.SMs)
}

func (c *call) message() message { return c.shape.message(c.layout.rowBytes) }

// usedSlotBytes is how much of a slot a normal dispatch fills.
func (c *call) usedSlotBytes() int {
	return tensor.Align(c.rows.rowBytes+4*(c.rows.scaleWords+2*c.shape.TopK+1), tensor.VectorBytes)
}

func (b *Buffer) checkFits(c *tensor.Check, s Shape, format Format) {
	if c.Err != nil {
		return
	}
	_, returning := areas{}.combineLayout(s, b.islands.mostReturnRegions())
	if needed := max(s.MemoryBytes(format), tensor.CeilDiv(returning.memoryBytes(), b.islands.growth(b.TopK))); needed > b.Bytes {
		c.Failf("num_rdma_bytes is %d, but must be at least %d for a capacity of %d tokens, hidden size %d, top-%d and "+
			"%d experts on %d ranks: see get_low_latency_rdma_size_hint",
			b.Bytes, needed, s.Capacity, s.Hidden, s.TopK, s.Experts, s.Ranks)
	}
}

// PlanDispatch checks a dispatch's inputs, and returns the shape that sizes its Delivery.
func (b *Buffer) PlanDispatch(t *Tokens) (Shape, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Kind(&t.X, tensor.BFloat16, 2)
	c.Kind(&t.TopKIdx, tensor.Int64, 2)
	s := Shape{
		Ranks: b.Ranks, Capacity: t.Capacity, Experts: t.Experts,
		Tokens: t.X.Size(-2), Hidden: t.X.Size(-1), TopK: t.TopKIdx.Size(-1),
	}
	s.check(&c)
	t.Format.checkHidden(&c, s.Hidden)
	c.Dense(&t.X, tensor.BFloat16, s.Tokens, s.Hidden)
	c.AlignedRows(&t.X)
	c.Dense(&t.TopKIdx, tensor.Int64, s.Tokens, s.TopK)
	if t.CumulativeCounts.Present() {
		c.Dense(&t.CumulativeCounts, tensor.Int32, s.LocalExperts())
	}
	if t.WaitTimes.Present() {
		c.Dense(&t.WaitTimes, tensor.Int64, s.Ranks)
	}
	if t.Format.isNVFP4() {
		nvfp4.CheckGlobalScale(&c, &t.GlobalScale)
	}
	b.checkFits(&c, s, t.Format)
	return s, c.Err
}

// Dispatch sends each token to its experts.
func (b *Buffer) Dispatch(t *Tokens, d *Delivery, stream cuda.Stream, split bool) (Started, error) {
	s, err := b.PlanDispatch(t)
	if err != nil {
		return Started{}, err
	}
	c := tensor.CheckOn(b.Device, "the buffer")
	experts, rows := s.LocalExperts(), s.ExpertRows()
	s.checkDelivered(&c, t.Format, &d.Rows, &d.Scales)
	c.Dense(&d.Counts, tensor.Int32, experts)
	c.Dense(&d.SourceTokens, tensor.Int32, experts, rows)
	c.Dense(&d.Runs, tensor.Int64, experts, s.Ranks)
	c.Dense(&d.Routes, tensor.Int32, s.RouteWords())
	if c.Err != nil {
		return Started{}, c.Err
	}
	layout, _ := b.areas.dispatchLayout(s, t.Format)
	return b.start(split, func() {
		b.current = call{kind: dispatchKind, shape: s, format: t.Format, layout: layout, stream: stream, tokens: *t, delivery: *d}
	})
}

// Combine returns the experts' rows to their tokens.
func (b *Buffer) Combine(r *Results, stream cuda.Stream, split bool) (Started, error) {
	s := r.Dispatched
	s.Ranks = b.Ranks
	c := tensor.CheckOn(b.Device, "the buffer")
	s.check(&c)
	b.checkFits(&c, s, NVFP4) // the format that needs least
	c.Dense(&r.Routes, tensor.Int32, s.RouteWords())
	c.Dense(&r.X, tensor.BFloat16, s.LocalExperts(), s.ExpertRows(), s.Hidden)
	c.AlignedRows(&r.X)
	if r.ZeroCopy.Present() {
		c.Dense(&r.ZeroCopy, tensor.BFloat16, s.LocalExperts(), s.ExpertRows(), s.Hidden)
		c.AlignedRows(&r.ZeroCopy)
	}
	c.Dense(&r.TopKIdx, tensor.Int64, s.Tokens, s.TopK)
	c.Dense(&r.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
	c.Dense(&r.Out, tensor.BFloat16, s.Tokens, s.Hidden)
	c.AlignedRows(&r.Out)
	if r.WaitTimes.Present() {
		c.Dense(&r.WaitTimes, tensor.Int64, s.Ranks)
	}
	if r.Progress != nil && c.Err == nil {
		r.Progress.check(&c, s)
	}
	if c.Err != nil {
		return Started{}, c.Err
	}
	layout, _ := b.areas.combineLayout(s, 1)
	return b.start(split, func() {
		ordered := r.Progress != nil && b.current.delivery.Routes.Data == r.Routes.Data
		b.current = call{kind: combineKind, shape: s, layout: layout, stream: stream, results: *r, ordered: ordered}
		if r.ZeroCopy.Present() {
			b.current.results.X = r.ZeroCopy
		}
	})
}
