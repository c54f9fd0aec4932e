package moe

import (
	"errors"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// DecodeTokens is the most that any rank may have on the decode path.
//
//python:export
const DecodeTokens = 256

// Group is one rank's part of a layer whose experts are split evenly among a buffer's ranks. Its passes are collective.
// If one fails, ep.Buffer.GiveUp must follow, for those of its Calls that have not started.
type Group struct {
	Buffer *ep.Buffer
	Client ep.Client
	GroupSettings
}

// GroupSettings are those of one layer's pass.
type GroupSettings struct {
	Layer int // its number among the buffer's layers

	// Decodes says that the buffer has slots for DecodeTokens, and has been prepared for packed rows. Otherwise all
	// tokens go through the rings, as they do in prefill.
	Decodes bool
	RingSMs int // which a dispatch through slots also keeps to, beside shared experts

	// SideStream takes the shared experts. If it is 0 or the pass's own stream, they run before the dispatch instead.
	SideStream cuda.Stream

	// Captured says that the pass is going into a graph, which cannot wait for counts.
	Captured     bool
	GraphTokens  int  // from each rank, that a graph has room for; 0 for as many as any has had
	DecodeGraphs bool // take the decode path, if this rank's tokens are few enough
}

// Calls is the number that a pass makes: a dispatch and a combine. A backward pass also dispatches the gradients, and a
// forward pass that may decode first has a barrier, to pick its path.
func Calls(decodes, backward bool) int {
	if decodes || backward {
		return 3
	}
	return 2
}

// inPass runs a collective pass's steps, unless its inputs have failed their check.
func (g *Group) inPass(caller ep.Caller, options *Options, checkErr error, take func(s *steps)) error {
	return g.Buffer.InPass(caller, func() error {
		s := &steps{g, options, checkErr}
		if s.err == nil {
			take(s)
		}
		return s.err
	})
}

// RunOn is that of a Pass.
func (f *Forward) RunOn(g *Group) error { return f.runOn(g, f.check(), nil) }

func (f *Forward) runOn(g *Group, checkErr error, shared LocalPass) error {
	return g.inPass(ep.CallerOf(g.Layer, false), &f.Options, checkErr, func(s *steps) {
		tokens := f.Tokens.Values.Size(-2)
		if room := s.roomInGraph(tokens); s.allDecode(max(room, tokens)) {
			s.decode(f, shared, room)
		} else {
			s.prefill(f, shared, room)
		}
	})
}

// decodesInGraphs holds across islands too, where the rings cannot be captured.
func (g *Group) decodesInGraphs() bool { return g.DecodeGraphs || g.Buffer.Islands() > 1 }

// roomInGraph is in tokens from each rank, and 0 outside a graph.
func (s *steps) roomInGraph(tokens int) int {
	switch {
	case !s.Captured:
		return 0
	case s.GraphTokens > 0:
		return max(tokens, s.GraphTokens)
	case s.Decodes && s.decodesInGraphs() && tokens <= DecodeTokens:
		return DecodeTokens
	}
	status, _ := s.Buffer.Status() // a closed buffer fails the first call too
	return max(tokens, DecodeTokens, status.MostTokens)
}

// allDecode asks the other ranks. A graph cannot, so it only tells them.
func (s *steps) allDecode(tokens int) bool {
	if !s.Decodes {
		return false
	}
	barrier := &ep.Call{Operation: ep.Barrier, WaitsForCounts: !s.Captured, Stream: s.Stream}
	if tokens > DecodeTokens || s.Captured && !s.decodesInGraphs() {
		barrier.Number = 1
	}
	s.call(barrier)
	return s.err == nil && barrier.Number == 0 && (s.Captured || barrier.Totals[0] == 0)
}

func (s *steps) dispatchOf(e *Experts, in *Inputs) *ep.Call {
	c := &ep.Call{Operation: ep.Dispatch, In: ep.Rows{Values: in.Tokens.Values, TopKIdx: in.TopKIdx, TopKWeights: in.TopKWeights}}
	c.Handle.Capacity, c.Handle.Experts, c.Stream = DecodeTokens, s.Buffer.Ranks*e.count(), s.Stream
	if e.Down.fp8() || e.CastsToFP8 {
		c.Format = ep.FP8
	}
	return c
}

// layerReduction has a combine through slots weigh and sum the rows as prefill would.
var layerReduction = ep.Reduction{OnRanks: true, OnIslands: true, Weighs: true, InRankOrder: true}

// decode has the dispatch pack the rows.
func (s *steps) decode(f *Forward, shared LocalPass, room int) {
	t := &roundTrip{steps: s, dispatch: s.dispatchOf(&f.Experts, &f.Inputs), bias: f.Addend}
	if shared != nil && s.hasSideStream() {
		t.dispatch.SMs = s.RingSMs
	}
	f.Kept = tensor.View{}
	if f.Keeps && !s.Captured {
		// A backward pass gets these tokens through the rings. It packs them in this same order, and expects this size.
		t.describeKept = func() *tensor.View {
			f.Kept = describeKept(&f.Experts, f.Tokens.Values.Device, countedSlots(t.dispatch))
			return &f.Kept
		}
	}
	t.layOut = func(w *workspace) {
		// Kept is sized for the most padding that the experts could need. The GEMMs have only the dispatch's rows.
		kept := f.Kept
		kept.Shape[0] = t.results.Size(-2)
		f.gemms.kept = partsOf(&kept, &f.Experts)
		f.gemms.layOut(w, w.takeMultiplied(&f.Experts, &f.cast), &t.rows, &t.results, &t.ends, t.likelySlots)
	}
	s.duringDispatch(shared, &t.bias, func() { t.deliver(room) })
	s.castExperts(&f.Experts, &f.cast, false)
	f.gemms.run(s)
	f.Out = t.combine(layerReduction, tensor.View{})
}

func (s *steps) prefill(f *Forward, shared LocalPass, room int) {
	var dispatch *ep.Call
	var arrived Inputs
	bias := f.Addend
	s.duringDispatch(shared, &bias, func() { dispatch, arrived = s.send(&f.Experts, &f.Inputs, room) })
	if ends := &dispatch.Handle.SourceEnds; s.Captured && s.err == nil { // the room for more tokens must not cost time
		arrived.Arrived = ends.Matrix(ends.At(0, s.Buffer.Ranks-1, 0), 1, 1, 1)
	}
	local := &Forward{Experts: f.Experts, Inputs: arrived, Options: f.Options, OutInWorkspace: true, Keeps: f.Keeps && !s.Captured}
	s.runPass(local)
	f.Kept = local.Kept
	f.Out = s.combineThroughRings(dispatch, ep.Rows{Values: local.Out}, bias).Values
}

// send dispatches through the rings, and returns the inputs of this rank's experts. Outside a graph the host waits for
// the counts, and so allocates only the rows that are needed.
func (s *steps) send(e *Experts, in *Inputs, room int) (*ep.Call, Inputs) {
	if s.err == nil && s.Captured && s.Buffer.Islands() > 1 {
		s.err = errors.New("across hosts normal mode waits for the ranks' counts, so it cannot be captured in a graph")
	}
	c := s.dispatchOf(e, in)
	destinations := &ep.Destinations{TopKIdx: in.TopKIdx, Experts: c.Handle.Experts}
	s.allocate(s.Buffer.PlanDestinations(destinations))
	s.do(func(*Options) error { return s.Buffer.CountDestinations(destinations, s.Stream) })
	c.Flow, c.SMs, c.InRank, c.ExpertCounts = ep.Rings, s.RingSMs, destinations.InRank, destinations.ExpertCounts
	c.Room, c.WaitsForCounts = s.Buffer.Ranks*room, !s.Captured
	out := s.call(c)
	return c, Inputs{
		Tokens: Rows{out.Values, out.Scales}, TopKIdx: out.TopKIdx, TopKWeights: out.TopKWeights,
		Slots: countedSlots(c), ExpectedSlots: in.TopKIdx.Count(),
	}
}

// combineThroughRings sums rows with the handle of their dispatch.
func (s *steps) combineThroughRings(dispatch *ep.Call, in ep.Rows, bias tensor.View) *ep.Rows {
	return s.call(&ep.Call{
		Operation: ep.Combine, Flow: ep.Rings, In: in, Handle: dispatch.Handle, Biases: [2]tensor.View{bias}, SMs: s.RingSMs, Stream: s.Stream,
	})
}

// RunOn is that of a Pass. The experts' gradients are those of this rank's.
func (b *Backward) RunOn(g *Group) error { return b.runOn(g, b.check(), nil) }

func (b *Backward) runOn(g *Group, checkErr error, shared LocalPass) error {
	return g.inPass(ep.CallerOf(g.Layer, true), &b.Options, checkErr, func(s *steps) {
		var dispatch *ep.Call
		bias, inBF16 := b.Addend, b.Experts
		inBF16.Down.Scales, inBF16.CastsToFP8 = tensor.View{}, false // whatever the experts' format, the tokens are sent in BF16
		s.duringDispatch(shared, &bias, func() {
			room := s.roomInGraph(b.Tokens.Values.Size(-2))
			dispatch, b.Inputs = s.send(&inBF16, &b.Inputs, room)
			s.sendGradients(b, dispatch, room)
		})
		b.Addend = tensor.View{} // which has a row for each of this rank's tokens, and not for those that have arrived
		s.runPass(b)
		sums := s.combineThroughRings(dispatch, ep.Rows{Values: b.OfTokens, TopKWeights: b.OfWeights}, bias)
		b.OfTokens, b.OfWeights = sums.Values, sums.TopKWeights
	})
}
