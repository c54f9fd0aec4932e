package protocol

import (
	"moego/pkg/tensor"
)

// RouteColumns is how many a route has before its rows. See Handle in handle.cuh.
//
//python:export
const RouteColumns = 2

// Handle is what a dispatch leaves for its combine, and for dispatches that repeat its routing.
type Handle struct {
	Capacity, Experts int
	Alignment         int // of a packed expert's first row
	Tokens, TopK      int
	Hidden            int // which padded results must have too

	// Counted says that the host has waited for the counts. Otherwise the next three are the worst case.
	Counted                bool
	Arrivals, ExpandedRows int // the rows of the two packed layouts
	MostTokens             int // on any rank

	// A dispatch through Slots has all its arrays in Record, except that Routes are apart once they have been Counted.
	Record, Routes tensor.View

	// One through Rings has a tensor for each, as DeepEP's has. Forwarded is the Positions of the tokens that this rank
	// forwards, and is present only across islands.
	SourceEnds, Sent, DispatchID, Positions, SourceTokens, Forwarded tensor.View
}

// AssumeWorstCase sets the counts of a handle that has not been Counted. Tokens that repeat an expert can exceed them.
func (h *Handle) AssumeWorstCase(s Shape) {
	expanded := s.ExpertRows()*min(s.TopK, s.LocalExperts()) + (h.Alignment-1)*s.LocalExperts()
	h.Arrivals, h.ExpandedRows, h.MostTokens = s.ExpertRows(), tensor.Align(expanded, h.Alignment), s.Capacity
}

// HandleRows is the number of rows that the handle's dispatch has in the call's layout, or of each expert's padded ones.
func (c *Call) HandleRows() int {
	if c.Layout == PackedByExpert {
		return c.Handle.ExpandedRows
	}
	return c.Handle.Arrivals
}

// Arrays are a handle's. Those that its call does not have are empty. Only the buffer's device can read them.
type Arrays[Array any] struct {
	DispatchID Array // says which dispatch the handle comes from: see dispatch_id.cuh
	Arrivals   Array // one word: how many routes are in use
	MostTokens Array // one word
	ExpertIDs  Array // int64 [tokens][topk]: a copy of this rank's topk_idx

	// For each local expert. The first two are for padded rows, and the others for packed ones.
	Runs         Array // int64 [ranks]: first row << 32 | count, for each source
	SourceTokens Array // [rows]: each row's index on its source rank. Through Rings there is one list for all
	Counts       Array
	Ends         Array // the expert's end row, or ByToken the end of its padding had it been expanded

	SourceEnds Array // the tokens from the sources up to each. Through Rings each is repeated for every rank
	Routes     Array // [arrivals][RouteColumns + topk]

	// For the rings. Through Rings a token has a position for each rank, or across islands for each island; otherwise it
	// has one for each top-k slot.
	Positions       Array // among the tokens that go there
	ExpertPositions Array // [tokens][topk]: among the top-k slots that chose the same expert
	Sent            Array // the tokens for each rank, and then across islands for each island

	ForwardedExpertIDs Array // [forwarded ranks][capacity][topk]
}

// Span is a range of a record's words.
type Span struct{ At, Words int }

// Record places the arrays of a dispatch through Slots, and returns the words of them all. The arrays that users can
// see come first, so their places do not depend on the number of ranks that this one forwards for.
func Record(s Shape, padded, counted bool, forwardedRanks int) (spans Arrays[Span], words int) {
	add := func(length int) Span {
		words += length
		return Span{words - length, length}
	}
	spans.ExpertIDs = add(2 * s.Tokens * s.TopK)
	if padded {
		spans.Runs, spans.SourceTokens = add(2*s.Experts), add(s.Experts*s.Capacity)
	} else {
		spans.Counts, spans.Ends, spans.SourceEnds = add(s.LocalExperts()), add(s.LocalExperts()), add(s.Ranks)
	}
	spans.DispatchID, spans.Arrivals, spans.MostTokens = add(1), add(1), add(1)
	if !counted {
		spans.Routes = add(s.ExpertRows() * (RouteColumns + s.TopK))
	}
	spans.ForwardedExpertIDs = add(forwardedRanks * s.Capacity * s.TopK)
	if !padded && forwardedRanks == 0 && s.Capacity > fewestStreamedTokens {
		spans.Positions, spans.ExpertPositions = add(s.Tokens*s.TopK), add(s.Tokens*s.TopK)
	}
	return spans, words
}

// Record is that of a call through Slots.
func (c *Call) Record(m *Islands) (spans Arrays[Span], words int) {
	forwardedRanks := len(m.ForwardedRanks)
	if m.Count() == 1 {
		forwardedRanks = 0
	}
	return Record(c.Shape, c.IsPadded(), c.Handle.Counted, forwardedRanks)
}

// Arrays finds those of the call's handle.
func (c *Call) Arrays(m *Islands) Arrays[[]int32] {
	h, words := &c.Handle, tensor.Elements[int32]
	if c.Flow == Rings || !h.Record.Present() {
		return Arrays[[]int32]{
			DispatchID: words(&h.DispatchID), SourceTokens: words(&h.SourceTokens), SourceEnds: words(&h.SourceEnds),
			Positions: words(&h.Positions), Sent: words(&h.Sent),
		}
	}
	spans, _ := c.Record(m)
	record := words(&h.Record)
	find := func(span Span, otherwise *tensor.View) []int32 {
		if span.Words == 0 {
			return words(otherwise)
		}
		return record[span.At:][:span.Words]
	}
	none := &tensor.View{}
	return Arrays[[]int32]{
		DispatchID: find(spans.DispatchID, none), Arrivals: find(spans.Arrivals, none), MostTokens: find(spans.MostTokens, none),
		ExpertIDs: find(spans.ExpertIDs, none), Runs: find(spans.Runs, none), SourceTokens: find(spans.SourceTokens, none),
		Counts: find(spans.Counts, &c.Counts), Ends: find(spans.Ends, none), SourceEnds: find(spans.SourceEnds, none),
		Routes: find(spans.Routes, &h.Routes), Positions: find(spans.Positions, none),
		ExpertPositions: find(spans.ExpertPositions, none), ForwardedExpertIDs: find(spans.ForwardedExpertIDs, none),
	}
}

// A handle's dispatch id says which dispatch it comes from. dispatch_id.cuh lays it out.
const (
	// InvalidDispatchID is posted for a handle that cannot be used. Peers whose own handle is good would otherwise wait
	// for rows that this rank does not have.
	InvalidDispatchID = 0xFFFF

	MaskGenerationShift = 16
	GenerationShift     = 25
	MaskGenerations     = 1<<(GenerationShift-MaskGenerationShift) - 1
)
