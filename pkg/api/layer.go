package api

import (
	"sync"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

type layerInputs struct {
	GateUp                  tensor.View
	GateUpScales            tensor.View `name:"gate_up[1]" optional:"true"`
	Down                    tensor.View
	DownScales              tensor.View `name:"down[1]" optional:"true"`
	Clamp                   float64
	X, TopkIdx, TopkWeights tensor.View
}

func (a *layerInputs) copyTo(e *moe.Experts, in *moe.Inputs) {
	e.GateUp.Values, e.GateUp.Scales, e.Down.Values, e.Down.Scales = a.GateUp, a.GateUpScales, a.Down, a.DownScales
	e.Limit, in.Tokens.Values, in.TopKIdx, in.TopKWeights = float32(a.Clamp), a.X, a.TopkIdx, a.TopkWeights
}

// FastCheckLayer checks a layer's inputs as the user has given them, except that each is a matrix.
func FastCheckLayer(address int64) int64 {
	return frame.Serve(address, func(a *layerInputs) (frame.None, error) {
		var experts moe.Experts
		var inputs moe.Inputs
		a.copyTo(&experts, &inputs)
		return done(inputs.Check(&experts))
	})
}

type passArguments struct {
	layerInputs
	moe.Options
	Gradient      tensor.View `optional:"true"` // of the result, for the backward pass
	TrainsExperts bool
}

// pass is given the room for a forward one.
func (a *passArguments) pass(f *moe.Forward) moe.Pass {
	if a.Gradient.Present() {
		b := &moe.Backward{Gradient: a.Gradient, TrainsExperts: a.TrainsExperts, Options: a.Options}
		a.copyTo(&b.Experts, &b.Inputs)
		return b
	}
	a.copyTo(&f.Experts, &f.Inputs)
	f.Options = a.Options
	return f
}

// forwards keeps a decode step from allocating kilobytes.
var forwards = sync.Pool{New: func() any { return new(moe.Forward) }}

// RunPass runs one device's experts, forward or backward. Without the outputs that it needs, it only describes them.
func RunPass(address int64) int64 {
	type arguments struct {
		passArguments
		Outputs []tensor.View
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		f := forwards.Get().(*moe.Forward)
		pass := a.pass(f)
		outputs, err := pass.Plan(make([]*tensor.View, 0, len(a.Outputs)))
		if err != nil || !provide(outputs, a.Outputs) {
			return outputs, err // which point into f
		}
		defer forwards.Put(f)
		return nil, pass.Run()
	})
}

// StartGroupPass begins the collective pass, which Continue takes to its end.
func StartGroupPass(address int64) int64 {
	type arguments struct {
		onBuffer
		Ticket int
		moe.GroupSettings
		passArguments
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		return b.startPass(a.Ticket, a.GroupSettings, a.pass(new(moe.Forward)).RunOn)
	})
}

// FastCountGroupCalls returns the number of the exchange's calls in a collective pass.
func FastCountGroupCalls(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Decodes, Backward bool }) (int, error) { return moe.Calls(a.Decodes, a.Backward), nil })
}
