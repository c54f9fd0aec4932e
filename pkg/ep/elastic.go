package ep

import (
	"errors"
	"math"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// The limits of elastic calls, besides those of a Shape.
const (
	MaxAlignment  = 1 << 16
	MaxScaleWords = 1<<(16-topKBits) - 1
)

// Handle is what an elastic dispatch leaves for later calls. See Handle in handle.cuh.
type Handle struct {
	Capacity, Experts int
	ExpertIDs         tensor.View // a copy of the dispatch's TopKIdx
	Sources           tensor.View // a row for each token that arrived
	Record            tensor.View // the rest: first each local expert's end row, its count, and each group's end
}

// Phase is the part of an elastic dispatch to run. One whose outputs fit the rows exactly counts, reads the Totals and
// then places. It is complete for its peers once it has counted.
type Phase int

// The phases.
const (
	Whole Phase = iota
	Counting
	Placing
)

// ElasticDispatch sends rows as they are, or cast if CastFP8, and packs those that arrive.
type ElasticDispatch struct {
	Tokens           Rows
	CastFP8          bool
	Handle           Handle
	Repeats          bool // the dispatch that filled in Handle; Tokens.TopKIdx is then its ExpertIDs
	Expands          bool // to a row for each top-k slot, by expert
	Alignment        int  // of an expert's first row
	ZeroesGaps       bool
	Hybrid           bool        // groups are the ranks of one place on each island, and not single ranks
	CumulativeCounts tensor.View // optional
	SMs              int         // a hint; 0 for all

	Phase    Phase
	Received Rows // without TopKIdx if it expands
}

// ElasticCombine returns rows to their tokens and sums them, as combine.cuh in kernels/elastic describes.
type ElasticCombine struct {
	Results, Sums Rows // values, and optional weights
	Biases        [2]tensor.View
	Handle        Handle
	Expanded      bool
	Reduces       bool // ranks sum their own rows first, and with Hybrid so do islands
	Hybrid        bool
	Weighs        bool // expanded rows are multiplied by their weights, which do not go back
	ByRank        bool // partial sums are added in the order that normal mode adds them
	SMs           int
}

// ElasticSizes are those of a dispatch's outputs. The rows are the most that tokens with distinct experts can need.
type ElasticSizes struct{ Rows, ExpandedRows, RecordWords int }

// PrepareElastic must come before the first elastic call, while no peer waits for this rank.
func (b *Buffer) PrepareElastic() error {
	if b.Shrinks {
		return errors.New("the buffer was built with enable_shrink=True, but elastic calls need every rank")
	}
	return b.locked(func() error { return b.backend.prepareElastic() })
}

func (b *Buffer) checkElasticShape(c *tensor.Check, h *Handle, topKIdx *tensor.View, rowBytes int) Shape {
	c.Kind(topKIdx, tensor.Int64, 2)
	s := Shape{Ranks: b.Ranks, Capacity: h.Capacity, Experts: h.Experts, Hidden: rowBytes / 2, Tokens: topKIdx.Size(-2), TopK: topKIdx.Size(-1)}
	c.Dense(topKIdx, tensor.Int64, s.Tokens, s.TopK)
	c.Range("num_max_tokens_per_rank", s.Capacity, 1, MaxCapacity)
	b.checkExperts(c, "num_experts", s.Experts)
	c.Range("top-k, the last size of topk_idx,", s.TopK, 1, MaxTopK)
	c.Range("the size in bytes of a row of x", rowBytes, tensor.VectorBytes, 2*MaxHidden)
	if s.Tokens > s.Capacity {
		c.Failf("%s has %d tokens, but may have at most num_max_tokens_per_rank, %d", topKIdx.Name, s.Tokens, s.Capacity)
	}
	return s
}

func (b *Buffer) checkElasticFits(c *tensor.Check, s Shape, needed int) {
	if c.Err == nil && needed > b.Bytes {
		c.Failf("num_bytes is %d, but must be at least %d for a capacity of %d tokens, rows of %d bytes and top-%d on %d "+
			"ranks: see get_buffer_size_hint", b.Bytes, needed, s.Capacity, 2*s.Hidden, s.TopK, s.Ranks)
	}
}

func (b *Buffer) checkHandle(c *tensor.Check, h *Handle, s Shape, hasSources bool) {
	c.Dense(&h.ExpertIDs, tensor.Int64, s.Tokens, s.TopK)
	if hasSources {
		c.Dense(&h.Sources, tensor.Int32, h.Sources.Size(-2), sourceColumns+s.TopK)
		c.Range("the rows of the handle's sources", h.Sources.Size(-2), 0, s.ExpertRows())
	}
	if c.Err == nil {
		c.Dense(&h.Record, tensor.Int32, b.islands.recordOf(s).words)
	}
}

// planElastic checks all of a dispatch's inputs that the user gives.
func (b *Buffer) planElastic(c *tensor.Check, d *ElasticDispatch) *call {
	t := &d.Tokens
	rows := b.checkTokens(c, t, d.CastFP8)
	c.Range("the last size of x[1]", rows.scaleWords, 0, MaxScaleWords)
	s := b.checkElasticShape(c, &d.Handle, &t.TopKIdx, t.Values.Size(-1)*t.Values.DType.Bytes())
	if t.Values.Size(-2) != s.Tokens {
		c.Failf("x has %d rows, but must have one for each of the %d of %s", t.Values.Size(-2), s.Tokens, t.TopKIdx.Name)
	}
	if t.TopKWeights.Present() {
		c.Dense(&t.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
	}
	c.Range("expert_alignment", d.Alignment, 1, MaxAlignment)
	c.Range("num_sms", d.SMs, 0, math.MaxInt32)
	if c.Err != nil {
		return nil
	}
	if d.CumulativeCounts.Present() {
		c.Dense(&d.CumulativeCounts, tensor.Int32, s.LocalExperts())
	}
	layout, needed := b.areas.elasticDispatchLayout(s, rows)
	b.checkElasticFits(c, s, needed.memoryBytes())
	planned := &call{
		kind: elasticDispatchKind, shape: s, rows: rows, layout: layout, elasticDispatch: d, tokens: Tokens{X: t.Values, TopKIdx: t.TopKIdx},
		reportsCounts: d.Phase == Counting, continues: d.Phase == Placing,
	}
	if d.Repeats {
		planned.kind = elasticRepeatKind
	}
	return planned
}

// PlanElastic checks a dispatch's inputs, so that its outputs can be sized.
func (b *Buffer) PlanElastic(d *ElasticDispatch) (ElasticSizes, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	planned := b.planElastic(&c, d)
	if c.Err != nil {
		return ElasticSizes{}, c.Err
	}
	s := planned.shape
	expanded := s.ExpertRows()*min(s.TopK, s.LocalExperts()) + (d.Alignment-1)*s.LocalExperts()
	return ElasticSizes{s.ExpertRows(), tensor.Align(expanded, d.Alignment), b.islands.recordOf(s).words}, nil
}

func (d *ElasticDispatch) checkReceived(c *tensor.Check, planned *call) {
	out, rows, topK := &d.Received, d.Received.Values.Size(-2), planned.shape.TopK
	c.Dense(&out.Values, planned.rows.dtype, rows, d.Tokens.Values.Size(-1))
	c.AlignedRows(&out.Values)
	c.Range("the number of rows received", rows, 0, math.MaxInt32/2)
	if words := planned.rows.scaleWords; words > 0 {
		checkScales(c, &out.Scales, rows, words)
	}
	if !d.Expands {
		c.Dense(&out.TopKIdx, tensor.Int64, rows, topK)
	}
	if d.Tokens.TopKWeights.Present() {
		checkRowWeights(c, &out.TopKWeights, d.Expands, rows, topK)
	}
}

func checkRowWeights(c *tensor.Check, weights *tensor.View, expanded bool, rows, topK int) {
	if expanded {
		c.Dense(weights, tensor.Float32, rows)
	} else {
		c.Dense(weights, tensor.Float32, rows, topK)
	}
}

// DispatchElastic runs one Phase.
func (b *Buffer) DispatchElastic(d *ElasticDispatch, stream cuda.Stream, split bool) (Started, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	planned := b.planElastic(&c, d)
	if c.Err != nil {
		return Started{}, c.Err
	}
	b.checkHandle(&c, &d.Handle, planned.shape, !planned.reportsCounts)
	if !planned.reportsCounts {
		d.checkReceived(&c, planned)
	}
	return b.startPlanned(&c, planned, stream, split)
}

func (b *Buffer) startPlanned(c *tensor.Check, planned *call, stream cuda.Stream, split bool) (Started, error) {
	if c.Err != nil {
		return Started{}, c.Err
	}
	planned.stream = stream
	return b.start(split, func() { b.current = *planned })
}

func (b *Buffer) planElasticCombine(c *tensor.Check, r *ElasticCombine, rows int) *call {
	x := &r.Results.Values
	s := b.checkElasticShape(c, &r.Handle, &r.Handle.ExpertIDs, b.checkValues(c, x, tensor.BFloat16))
	c.Shape(x, tensor.BFloat16, rows, s.Hidden)
	b.checkHandle(c, &r.Handle, s, true)
	if r.Results.TopKWeights.Present() || r.Weighs {
		checkRowWeights(c, &r.Results.TopKWeights, r.Expanded || r.Weighs, rows, s.TopK)
	}
	checkBiases(c, &r.Biases, s)
	c.Range("num_sms", r.SMs, 0, math.MaxInt32)
	if c.Err != nil {
		return nil
	}
	reduction := reduction{bySlot: r.Expanded && !r.Reduces, byIsland: r.Reduces && r.Hybrid && b.internode != nil, weights: r.Results.TopKWeights.Present() && !r.Weighs}
	layout, needed := b.areas.elasticCombineLayout(s, reduction, b.islands)
	b.checkElasticFits(c, s, tensor.CeilDiv(needed.memoryBytes(), b.growth))
	return &call{kind: elasticCombineKind, shape: s, layout: layout, elasticCombine: r, reduction: reduction}
}

// CheckElasticCombine checks a combine's inputs against the number of rows that its dispatch returned.
func (b *Buffer) CheckElasticCombine(r *ElasticCombine, rows int) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	b.planElasticCombine(&c, r, rows)
	return c.Err
}

// CombineElastic writes the Sums.
func (b *Buffer) CombineElastic(r *ElasticCombine, stream cuda.Stream, split bool) (Started, error) {
	c := tensor.CheckOn(b.Device, "the buffer")
	planned := b.planElasticCombine(&c, r, r.Results.Values.Size(-2))
	if c.Err != nil {
		return Started{}, c.Err
	}
	s := planned.shape
	c.Dense(&r.Sums.Values, tensor.BFloat16, s.Tokens, s.Hidden)
	c.AlignedRows(&r.Sums.Values)
	if planned.reduction.weights {
		c.Dense(&r.Sums.TopKWeights, tensor.Float32, s.Tokens, s.TopK)
	}
	return b.startPlanned(&c, planned, stream, split)
}

// Barrier ends once all ranks have begun it. With reportsCounts, Totals then gives the largest of their numbers, which
// stop at 65,535.
func (b *Buffer) Barrier(number int, reportsCounts bool, stream cuda.Stream) (Started, error) {
	s := Shape{Ranks: b.Ranks, Tokens: min(max(number, 0), math.MaxUint16)}
	return b.start(false, func() { b.current = call{kind: barrierKind, shape: s, reportsCounts: reportsCounts, stream: stream} })
}

// Speeds are in GB/s: of a GPU's links to its local peers, and of one SM's loads and stores.
type Speeds struct{ Link, Read, Write float64 }

// SuggestSMs is an even number of SMs for elastic calls: all of them, or if compute overlaps, enough to fill the links.
func (b *Buffer) SuggestSMs(topK int, overlaps bool, speeds Speeds) (int, error) {
	const fewest, onCPU = 4, 64
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Range("num_topk", topK, 1, MaxTopK)
	if !(min(speeds.Link, speeds.Read, speeds.Write) > 0) {
		c.Failf("nvlink_gbs, sm_read_gbs and sm_write_gbs are %v, but must be positive", speeds)
	}
	most := onCPU
	if b.Device != tensor.CPU {
		device, err := cuda.Get(int(b.Device))
		if err != nil {
			return 0, err
		}
		most = device.SMs / 2 * 2
	}
	if c.Err != nil || !overlaps {
		return most, c.Err
	}
	// A token is read once, and for each rank that it reaches is written to a slot, read from it and written again.
	reached := float64(b.Ranks) * (1 - math.Pow(1-1/float64(b.Ranks), float64(topK)))
	sms := speeds.Link * ((1+1/reached)/speeds.Read + 2/speeds.Write)
	return 2 * int(math.Ceil(min(max(sms, fewest), float64(most))/2)), nil
}
