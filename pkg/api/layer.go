package api

import (
	"cmp"
	"errors"
	"sync"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

type layerInputs struct {
	GateUp       tensor.View
	GateUpScales tensor.View `name:"gate_up[1]" optional:"true"`
	Down         tensor.View
	DownScales   tensor.View `name:"down[1]" optional:"true"`
	Clamp        float64
	formInputs
	FP8Training             bool `name:"fp8_training"`
	X, TopkIdx, TopkWeights tensor.View
}

func (a *layerInputs) copyTo(e *moe.Experts, in *moe.Inputs) error {
	e.GateUp.Values, e.GateUp.Scales, e.Down.Values, e.Down.Scales = a.GateUp, a.GateUpScales, a.Down, a.DownScales
	in.Tokens.Values, in.TopKIdx, in.TopKWeights = a.X, a.TopkIdx, a.TopkWeights
	e.CastsToFP8 = a.FP8Training
	return a.applyTo(e, a.Clamp, false)
}

// FastCheckLayer checks a layer's inputs as the user has given them, except that each is a matrix.
func FastCheckLayer(address int64) int64 {
	return frame.Serve(address, func(a *layerInputs) (frame.None, error) {
		var experts moe.Experts
		var inputs moe.Inputs
		if err := a.copyTo(&experts, &inputs); err != nil {
			return done(err)
		}
		return done(inputs.Check(&experts))
	})
}

// sharedInputs are all None for a layer without shared experts.
type sharedInputs struct {
	SharedGateUp       tensor.View `optional:"true"`
	SharedGateUpScales tensor.View `name:"shared_gate_up[1]" optional:"true"`
	SharedDown         tensor.View `optional:"true"`
	SharedDownScales   tensor.View `name:"shared_down[1]" optional:"true"`
	SharedWeights      tensor.View `optional:"true"`
}

// shared returns the shared experts, and their inputs.
func (a *passArguments) shared() (e moe.Experts, in moe.Inputs, err error) {
	if !a.SharedGateUp.Present() && !a.SharedDown.Present() {
		return e, in, errors.New("shared_weights is a tensor, but must be None, since the layer has no shared experts")
	}
	e.GateUp = moe.Weights{Values: stacked(a.SharedGateUp), Scales: stacked(a.SharedGateUpScales)}
	e.Down = moe.Weights{Values: stacked(a.SharedDown), Scales: stacked(a.SharedDownScales)}
	e.CastsToFP8 = a.FP8Training && !a.SharedDownScales.Present()
	err = cmp.Or(frame.Require(&a.SharedGateUp, "shared_gate_up"), frame.Require(&a.SharedDown, "shared_down"), a.applyTo(&e, a.Clamp, true))
	return e, moe.SharedInputs(&e, &moe.Rows{Values: a.X}, &a.SharedWeights), err
}

// stacked takes a matrix for that of a single expert.
func stacked(v tensor.View) tensor.View {
	if v.Dims == 2 {
		v.Dims, v.Shape = 3, [tensor.MaxDims]int{1, v.Shape[0], v.Shape[1]}
		v.Strides = [tensor.MaxDims]int{v.Shape[1] * v.Shape[2], v.Strides[0], v.Strides[1]}
	}
	return v
}

type passArguments struct {
	layerInputs
	sharedInputs
	moe.Options
	Keeps            bool        // for the forward pass; the rest are for the backward one
	Gradient         tensor.View `optional:"true"` // of the result
	Kept, SharedKept tensor.View `optional:"true"`
	ForwardCall      int
	TrainsExperts    bool
	TrainsShared     bool
}

// forwardRoom is the memory of a forward pass.
type forwardRoom struct{ routed, shared moe.Forward }

func (a *passArguments) pass(room *forwardRoom) (moe.Pass, error) {
	routed, err := a.routedPass(&room.routed)
	if err != nil || !a.SharedGateUp.Present() && !a.SharedDown.Present() && !a.SharedWeights.Present() {
		return routed, err
	}
	experts, inputs, err := a.shared()
	if a.Gradient.Present() {
		shared := &moe.Backward{
			Experts: experts, Inputs: inputs, Gradient: a.Gradient, Kept: a.SharedKept, TrainsExperts: a.TrainsShared, Options: a.Options,
		}
		return &moe.WithShared{Routed: routed, Shared: shared}, err
	}
	room.shared.Experts, room.shared.Inputs, room.shared.Options, room.shared.Keeps = experts, inputs, a.Options, a.Keeps
	return &moe.WithShared{Routed: routed, Shared: &room.shared}, err
}

func (a *passArguments) routedPass(f *moe.Forward) (moe.LocalPass, error) {
	if a.Gradient.Present() {
		b := &moe.Backward{Gradient: a.Gradient, Kept: a.Kept, TrainsExperts: a.TrainsExperts, Options: a.Options}
		b.ForwardCall = a.ForwardCall
		return b, a.copyTo(&b.Experts, &b.Inputs)
	}
	f.Options, f.Keeps = a.Options, a.Keeps
	return f, a.copyTo(&f.Experts, &f.Inputs)
}

// forwards keeps a decode step from allocating kilobytes.
var forwards = sync.Pool{New: func() any { return new(forwardRoom) }}

// RunPass runs one device's experts, forward or backward. Without the outputs that it needs, it only describes them.
func RunPass(address int64) int64 {
	type arguments struct {
		passArguments
		Outputs []tensor.View
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		room := forwards.Get().(*forwardRoom)
		pass, err := a.pass(room)
		if err != nil {
			return nil, err
		}
		outputs, err := pass.Plan(make([]*tensor.View, 0, len(a.Outputs)))
		if err != nil || !provide(outputs, a.Outputs) {
			return outputs, err // which point into the room
		}
		defer forwards.Put(room)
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
		pass, err := a.pass(new(forwardRoom))
		if err != nil {
			return 0, err
		}
		return b.startPass(a.Ticket, a.GroupSettings, pass.RunOn)
	})
}

// LastCountedCall numbers the eager forward pass that a buffer has just made.
func LastCountedCall(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (int, error) { return b.LastCounted() })
}

// FastCountGroupCalls returns the number of the exchange's calls in a collective pass.
func FastCountGroupCalls(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Decodes, Backward bool }) (int, error) { return moe.Calls(a.Decodes, a.Backward), nil })
}
