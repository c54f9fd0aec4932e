package moe

import (
	"cmp"
	"errors"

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
	Layer  int // its number among the buffer's layers

	// Decodes says that the buffer has slots for DecodeTokens, and has been prepared for packed rows. Otherwise all
	// tokens go through the rings, as they do in prefill.
	Decodes bool
	RingSMs int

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

// Forward takes a Forward's inputs, whose ids count the experts of all ranks, and sets its Out.
func (g *Group) Forward(f *Forward) error {
	return g.Buffer.InPass(ep.CallerOf(g.Layer, false), func() error {
		if err := f.checkPlain(&f.Experts, rowAlignment); err != nil {
			return err
		}
		room, err := g.roomInGraph(f.Tokens.Values.Size(-2))
		if err != nil {
			return err
		}
		switch decodes, err := g.allDecode(f, room); {
		case err != nil:
			return err
		case decodes:
			return g.decode(f, room)
		}
		return g.prefill(f, room)
	})
}

// decodesInGraphs holds across islands too, where the rings cannot be captured.
func (g *Group) decodesInGraphs() bool { return g.DecodeGraphs || g.Buffer.Islands() > 1 }

// roomInGraph is in tokens from each rank, and 0 outside a graph.
func (g *Group) roomInGraph(tokens int) (int, error) {
	switch {
	case !g.Captured:
		return 0, nil
	case g.GraphTokens > 0:
		return max(tokens, g.GraphTokens), nil
	case g.Decodes && g.decodesInGraphs() && tokens <= DecodeTokens:
		return DecodeTokens, nil
	}
	most, err := g.Buffer.MostTokens()
	return max(tokens, DecodeTokens, most), err
}

// allDecode asks the other ranks. A graph cannot, so it only tells them.
func (g *Group) allDecode(f *Forward, room int) (bool, error) {
	if !g.Decodes {
		return false, nil
	}
	barrier := &ep.Call{Operation: ep.Barrier, WaitsForCounts: !g.Captured, Stream: f.Stream}
	if max(room, f.Tokens.Values.Size(-2)) > DecodeTokens || g.Captured && !g.decodesInGraphs() {
		barrier.Number = 1
	}
	if err := g.Buffer.Run(barrier, g.Client); err != nil || g.Captured {
		return barrier.Number == 0, err
	}
	return barrier.Totals[0] == 0, nil
}

func (g *Group) dispatchOf(e *Experts, in *Inputs, options *Options) ep.Call {
	c := ep.Call{
		Operation: ep.Dispatch, In: ep.Rows{Values: in.Tokens.Values, TopKIdx: in.TopKIdx, TopKWeights: in.TopKWeights},
		Handle: ep.Handle{Capacity: DecodeTokens, Experts: g.Buffer.Ranks * e.count()}, Stream: options.Stream,
	}
	if e.Down.fp8() {
		c.Format = ep.FP8
	}
	return c
}

// decode has the dispatch pack the rows, and the combine weigh and sum them as the other path would.
func (g *Group) decode(f *Forward, room int) error {
	t := &roundTrip{buffer: g.Buffer, client: g.Client, dispatch: g.dispatchOf(&f.Experts, &f.Inputs, &f.Options)}
	t.layOut = func(w *workspace) { f.gemms.layOut(w, &f.Experts, &t.rows, &t.results, &t.ends, t.likelySlots) }
	if err := t.deliver(room); err != nil {
		return err
	}
	if err := f.gemms.run(&f.Options); err != nil {
		return err
	}
	f.Out = tensor.View{}
	return t.combine(ep.Reduction{OnRanks: true, OnIslands: true, Weighs: true, InRankOrder: true}, &f.Out)
}

func (g *Group) prefill(f *Forward, room int) error {
	dispatch, arrived, err := g.send(&f.Experts, &f.Inputs, room, &f.Options)
	if err != nil {
		return err
	}
	if g.Captured { // the room for more tokens must not cost time
		ends := &dispatch.Handle.SourceEnds
		arrived.Arrived = ends.Matrix(ends.At(0, g.Buffer.Ranks-1, 0), 1, 1, 1)
	}
	local := &Forward{Experts: f.Experts, Inputs: arrived, Options: f.Options, OutInWorkspace: true}
	if err := Run(local, g.Client); err != nil {
		return err
	}
	combine := g.callWith(dispatch, ep.Combine, ep.Rows{Values: local.Out})
	err = g.Buffer.Run(combine, g.Client)
	f.Out = combine.Out.Values
	return err
}

// send dispatches through the rings, and returns the inputs of this rank's experts. Outside a graph the host waits for
// the counts, and so allocates only the rows that are needed.
func (g *Group) send(e *Experts, in *Inputs, room int, options *Options) (c *ep.Call, arrived Inputs, err error) {
	if g.Captured && g.Buffer.Islands() > 1 {
		return nil, arrived, errors.New("across hosts normal mode waits for the ranks' counts, so it cannot be captured in a graph")
	}
	c = new(g.dispatchOf(e, in, options))
	destinations := ep.Destinations{TopKIdx: in.TopKIdx, Experts: c.Handle.Experts}
	outputs, err := g.Buffer.PlanDestinations(&destinations)
	if err == nil {
		err = g.Client.Serve(&ep.Request{Need: ep.NeedsOutputs, Tensors: outputs})
	}
	if err == nil {
		err = g.Buffer.CountDestinations(&destinations, options.Stream)
	}
	if err != nil {
		return nil, arrived, err
	}
	c.Flow, c.SMs, c.InRank, c.ExpertCounts = ep.Rings, g.RingSMs, destinations.InRank, destinations.ExpertCounts
	c.Room, c.WaitsForCounts = g.Buffer.Ranks*room, !g.Captured
	err = g.Buffer.Run(c, g.Client)
	return c, Inputs{
		Tokens: Rows{c.Out.Values, c.Out.Scales}, TopKIdx: c.Out.TopKIdx, TopKWeights: c.Out.TopKWeights,
		Slots: countedSlots(c), ExpectedSlots: in.TopKIdx.Count(),
	}, err
}

// callWith is a call through the rings with the handle of a dispatch.
func (g *Group) callWith(dispatch *ep.Call, operation ep.Operation, in ep.Rows) *ep.Call {
	return &ep.Call{
		Operation: operation, Flow: ep.Rings, Repeats: operation == ep.Dispatch, In: in, Handle: dispatch.Handle,
		SMs: g.RingSMs, Stream: dispatch.Stream,
	}
}

// Backward takes a Backward's inputs, and sets its gradients. Those of the experts are this rank's.
func (g *Group) Backward(b *Backward) error {
	return g.Buffer.InPass(ep.CallerOf(g.Layer, true), func() error {
		room, err := g.roomInGraph(b.Tokens.Values.Size(-2))
		if err := cmp.Or(err, b.checkPlain(&b.Experts, kAlignment), b.checkGradient()); err != nil {
			return err
		}
		dispatch, arrived, err := g.send(&b.Experts, &b.Inputs, room, &b.Options)
		if err != nil {
			return err
		}
		gradient := g.callWith(dispatch, ep.Dispatch, ep.Rows{Values: b.Gradient})
		if err := g.Buffer.Run(gradient, g.Client); err != nil {
			return err
		}
		b.Inputs, b.Gradient = arrived, gradient.Out.Values
		if err := Run(b, g.Client); err != nil {
			return err
		}
		combine := g.callWith(dispatch, ep.Combine, ep.Rows{Values: b.OfTokens, TopKWeights: b.OfWeights})
		err = g.Buffer.Run(combine, g.Client)
		b.OfTokens, b.OfWeights = combine.Out.Values, combine.Out.TopKWeights
		return err
	})
}
