// Package protocol says what a call is, and what the ranks agree on: its signature, its place in their memory, and what
// it records when it fails. It launches nothing. The backends beside it do.
package protocol

import (
	"cmp"
	"math"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Operation is what a call does.
type Operation int

// The operations.
const (
	Dispatch Operation = iota
	Combine
	Barrier // ends once all ranks have begun it
	Refusal // takes the place of a call that this rank could not make, so that its peers fail at once and stay in step
)

// Flow is how rows cross between the ranks of an island.
type Flow int

// The flows.
//
//python:export THROUGH_
const (
	// Slots has room in each receiver for a capacity of tokens from every rank, so rows leave without a handshake. On a
	// GPU, packed rows go through rings in that room whenever a rank has many tokens.
	Slots Flow = iota
	// Rings streams any number of tokens through a fixed memory, to the ranks that Call.InRank names. Its layout is ByToken.
	Rings
)

// Layout is the order of the rows that a dispatch delivers, and that a combine takes. Within it, rows are always in the
// order of source rank and then source token.
type Layout int

// The layouts. Through Slots, rows in the first two are called packed.
const (
	ByToken        Layout = iota // [rows][hidden], with a row for each token that has an expert here
	PackedByExpert               // [rows][hidden], with a row for each top-k slot; an expert starts at a multiple of Alignment
	PaddedByExpert               // [local experts][ranks * capacity][hidden], with a row for each token of each expert
)

// Reduction says where a combine through slots sums rows, besides at their token's rank. A combine of padded rows sums
// only there, and multiplies each row by its top-k weight as it does.
type Reduction struct {
	OnRanks     bool // each rank first sums its own rows of a token
	OnIslands   bool // and then each island sums its ranks'
	Weighs      bool // under OnRanks, rows are first multiplied by their weights, which then do not go back
	InRankOrder bool // sum the partials by rank, as Rings always does, and not by the last top-k slot that each covers
}

// Rows is a matrix of rows and what goes with each. All but Values are optional.
type Rows struct{ Values, Scales, TopKIdx, TopKWeights tensor.View }

// Call is one collective call. Its client sets the fields that it needs, up to Out.
type Call struct {
	Operation Operation
	Flow      Flow
	Layout    Layout
	Format    Format    // that a dispatch sends rows in
	Reduction Reduction // of a combine

	In     Rows   // a dispatch's tokens, or a combine's results
	Handle Handle // which a dispatch fills in, given its sizes

	// For a dispatch.
	Repeats              bool        // the routing of the dispatch that has filled in Handle
	Room                 int         // the outputs' rows. If it is 0 and the host does not wait, they hold the worst case
	ZeroesGaps           bool        // between experts
	ColumnMajorScales    bool        // as the GEMMs load them; padded rows always have those
	Hybrid               bool        // the handle counts sources by their index on their islands
	GlobalScale          tensor.View // under NVFP4
	InRank, ExpertCounts tensor.View // through Rings, unless it Repeats
	CumulativeCounts     tensor.View // optional: gains each local expert's count
	Tag                  int         // optional: a call tag, up to MaxTag, that is sent in place of each of the ExpertCounts

	// For a combine.
	Biases   [2]tensor.View // optional
	Progress TileProgress   // optional

	Number         int         // that a barrier posts, up to 65,535
	WaitsForCounts bool        // a dispatch's outputs then fit its rows exactly. See Totals
	WaitTimes      tensor.View // optional: gains the wait for each rank
	SMs            int         // a hint
	Stream         cuda.Stream
	Split          bool // it may be asked only to send, and to receive later

	// Out has the rows that a dispatch delivers, or a combine's sums. The client may give the values of the latter.
	Out Rows
	// Counts has each local expert's padded rows.
	Counts tensor.View
	// Totals follow a wait for the counts: the tokens that arrive and then each local expert's rows, or the largest of a
	// barrier's numbers.
	Totals []int
	// TagsAgree follows that wait too, and says that every rank has sent this one's Tag. If one rank has a Tag, all must.
	TagsAgree bool

	Plan
}

// MaxTag fits in a signal's value. It also keeps Totals, which then add up the ranks' call tags, within an int32.
const MaxTag = math.MaxInt32 / MaxRanks

// Plan is what a buffer has worked out about a call.
type Plan struct {
	Shape Shape
	Row   RowFormat
	Slots SlotLayout
	Rings RingLayout // all zeros unless rows may go through rings
	Nonce uint16     // the same on all ranks; it keeps this buffer's handles apart from another's

	Caller    Caller
	Continues bool   // this is the second half of a dispatch, which has counted its rows already
	Drops     bool   // and which has no outputs, and runs only for its peers' sake
	Capture   uint64 // that a split call's send went into
	// Ordered says that the last call was this combine's dispatch, which its stream must have waited for. So it need not
	// wait for the rest of that stream's work, which includes the GEMM that it is to overlap.
	Ordered bool

	// Across islands.
	Optimistic bool        // the transfer of the rows is queued without a wait for the headers
	FitsTokens bool        // the host waits for the headers, so that messages need no room for the whole capacity
	Staging    tensor.View // as bytes
	Messages   Messages    // in it, through Slots
	Compacted  Compacted   // or through Rings
	Round      *Round      // if this is the forwarders' part of a call through Rings, whose tokens are in the staging
}

// IsPadded says that the rows are PaddedByExpert.
func (c *Call) IsPadded() bool { return c.Layout == PaddedByExpert }

// IsExpanded says that a token has a row for each of its experts.
func (c *Call) IsExpanded() bool { return c.Layout != ByToken }

// HasHandle says that the call reads the handle of an earlier dispatch.
func (c *Call) HasHandle() bool { return c.Operation == Combine || c.Repeats }

// OnlyCounts holds for the first half of a dispatch that has two.
func (c *Call) OnlyCounts() bool {
	return c.Operation == Dispatch && !c.Repeats && !c.Continues && (c.Flow == Rings || c.WaitsForCounts)
}

// HasFixedSize says that across islands the call's transfers can have sizes that follow from its signature.
func (c *Call) HasFixedSize() bool { return c.Operation != Refusal && c.Flow == Slots }

// HeedsMask says whether the call leaves out masked ranks. The rings need every rank.
func (c *Call) HeedsMask(config *Config) bool { return config.Shrinks && c.Flow == Slots }

// ReturnsWeights says that a combine sends the top-k weights back to their tokens.
func (c *Call) ReturnsWeights() bool {
	return c.In.TopKWeights.Present() && !c.IsPadded() && !c.Reduction.Weighs
}

// ResultRows is the number of a combine's rows, or of each expert's padded ones.
func (c *Call) ResultRows() int { return c.In.Values.Size(-2) }

// TileProgress is how a GEMM that is still running tells a combine which of its padded rows are finished.
type TileProgress struct {
	Signals  tensor.View // for each local expert, one for each TileRows rows
	TileRows int         // 0 for one signal for each expert, which is set; otherwise the signals count up
	Finished int         // a signal's value by then
	SMs      int         // that send meanwhile
}

// Present says that there is such a GEMM.
func (p *TileProgress) Present() bool { return p.Signals.Present() }

// Tiles returns the rows that a signal stands for, and the number of each expert's signals.
func (p *TileProgress) Tiles(s Shape) (rows, count int) {
	rows = min(cmp.Or(p.TileRows, s.GroupCapacity()), s.GroupCapacity())
	return rows, tensor.CeilDiv(s.GroupCapacity(), rows)
}
