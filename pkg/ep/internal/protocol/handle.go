package protocol

import "moego/pkg/tensor"

// RouteColumns is the number of words that a route starts with: its token's slot and rank. A row for each top-k slot follows.
//
//python:export
const RouteColumns = 2

// Handle is what a dispatch leaves for its combine, and for dispatches that repeat its routing.
type Handle struct {
	// A dispatch through Slots has all its arrays in Record, except that Routes are apart once they have been Counted.
	Sizes
	Hidden         int // which padded results must have too
	Record, Routes tensor.View

	Routing
}

// Sizes are those of a dispatch through Slots. Here and below, tags give the names that Python's errors use.
type Sizes struct {
	Capacity     int `name:"num_max_tokens_per_rank"`
	Experts      int `name:"num_experts"`
	Alignment    int `name:"expert_alignment"` // of a packed expert's first row
	Tokens, TopK int

	// Counted says that the host has waited for the counts. Otherwise the next three are the worst case.
	Counted                bool
	Arrivals, ExpandedRows int // the rows of the two packed layouts
	MostTokens             int // on any rank
}

// Routing is the handle of a dispatch through Rings. It has a tensor for each array, as DeepEP's has. Forwarded is the
// Positions of the tokens that this rank forwards, and is present only across islands.
type Routing struct {
	SourceEnds   tensor.View `name:"the handle's ends"`
	Sent         tensor.View `name:"the handle's counts"`
	DispatchID   tensor.View `name:"the handle's dispatch id"`
	Positions    tensor.View `name:"the handle's positions"`
	SourceTokens tensor.View `name:"the handle's source tokens"`
	Forwarded    tensor.View `name:"the handle's forwarded positions" optional:"true"`
}

// AssumeWorstCase sets a handle's counts, unless they have been Counted. Tokens that repeat an expert can exceed them.
func (h *Handle) AssumeWorstCase(s Shape) {
	expanded := s.GroupCapacity()*min(s.TopK, s.LocalExperts()) + (h.Alignment-1)*s.LocalExperts()
	if !h.Counted {
		h.Arrivals, h.ExpandedRows, h.MostTokens = s.GroupCapacity(), tensor.Align(expanded, h.Alignment), s.Capacity
	}
}

// HandleRows is the number of rows that the handle's dispatch has in the call's layout, or of each expert's padded ones.
func (c *Call) HandleRows() int {
	if c.Layout == PackedByExpert {
		return c.Handle.ExpandedRows
	}
	return c.Handle.Arrivals
}

// Arrays are a handle's, as slices, addresses or offsets. Those that its call does not have are zero.
type Arrays[Array any] struct {
	DispatchID           Array `cuda:"int*"` // says which dispatch the handle comes from: see dispatch_id.cuh
	Arrivals, MostTokens Array `cuda:"int*"` // a word each; the first is how many routes are in use
	ExpertIDs            Array `cuda:"i64*"` // [tokens][topk]: a copy of this rank's topk_idx

	// For each local expert. The first two are for padded rows, and the last for packed ones.
	Runs         Array `cuda:"i64*"` // [ranks]: first row << 32 | count, for each source
	SourceTokens Array `cuda:"int*"` // [rows]: each row's index on its source rank. Through Rings there is one list for all
	Counts       Array `cuda:"int*"`
	Ends         Array `cuda:"int*"` // the expert's end row. With the layout ByToken, where its aligned rows would end if packed by expert

	SourceEnds Array `cuda:"int*"` // the tokens from the sources up to each. Through Rings each is repeated for every rank
	Routes     Array `cuda:"int*"` // [arrivals][RouteColumns + topk]

	// For the rings. Through Rings a token has a position for each rank, or across islands for each island; otherwise it
	// has one for each top-k slot.
	Positions       Array `cuda:"int*"` // among the tokens that go there
	ExpertPositions Array `cuda:"int*"` // [tokens][topk]: among the top-k slots that chose the same expert
	Sent            Array `cuda:"int*"` // the tokens for each rank, and then across islands for each island

	ForwardedExpertIDs Array `cuda:"int*"` // [forwarded ranks][capacity][topk]
}

// Span makes the Array of some of a tensor's words.
type Span[Array any] func(v *tensor.View, first, words int) Array

// Offset is the Span of a first word.
func Offset(_ *tensor.View, first, _ int) int { return first }

// ArraysOf finds those of a call's handle, and returns the words of its Record. The arrays that users can see come first
// in that, so their places do not depend on the number of ranks that this one forwards for.
func ArraysOf[Array any](c *Call, forwardedRanks int, span Span[Array]) (a Arrays[Array], words int) {
	s, h := &c.Shape, &c.Handle
	whole := func(v *tensor.View) Array { return span(v, 0, v.Count()) }
	if c.Flow == Rings || c.Operation == Barrier || c.Operation == Refusal { // the last two have none
		a.DispatchID, a.SourceTokens, a.SourceEnds = whole(&h.DispatchID), whole(&h.SourceTokens), whole(&h.SourceEnds)
		a.Positions, a.Sent = whole(&h.Positions), whole(&h.Sent)
		return a, 0
	}
	next := func(length int) Array {
		words += length
		return span(&h.Record, words-length, length)
	}
	a.ExpertIDs = next(2 * s.Tokens * s.TopK)
	if c.IsPadded() {
		a.Runs, a.SourceTokens, a.Counts = next(2*s.Experts), next(s.Experts*s.Capacity), whole(&c.Counts)
	} else {
		a.Counts, a.Ends, a.SourceEnds = next(s.LocalExperts()), next(s.LocalExperts()), next(s.Ranks)
	}
	a.DispatchID, a.Arrivals, a.MostTokens, a.Routes = next(1), next(1), next(1), whole(&h.Routes)
	if !h.Counted {
		a.Routes = next(s.GroupCapacity() * (RouteColumns + s.TopK))
	}
	if forwardedRanks > 0 {
		a.ForwardedExpertIDs = next(forwardedRanks * s.Capacity * s.TopK)
	} else if !c.IsPadded() && s.Capacity > fewestStreamedTokens {
		a.Positions, a.ExpertPositions = next(s.Tokens*s.TopK), next(s.Tokens*s.TopK)
	}
	return a, words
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
