package api

import (
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// layerSettings are those of the process that a layer follows.
type layerSettings struct {
	NumSms, RowMultiple, ColumnMultiple int
	Pdl                                 bool
	Stream                              frame.CurrentStream
}

func (a *layerSettings) options() moe.Options {
	limits := gemm.Limits{SMs: a.NumSms, RowMultiple: a.RowMultiple, ColumnMultiple: a.ColumnMultiple}
	return moe.Options{Limits: limits, Stream: cuda.Stream(a.Stream), Dependent: a.Pdl}
}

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

type forwardArguments struct {
	layerInputs
	layerSettings
}

func (a *forwardArguments) describe(f *moe.Forward) *moe.Forward {
	a.copyTo(&f.Experts, &f.Inputs)
	f.Options = a.options()
	return f
}

type backwardArguments struct {
	forwardArguments
	Gradient      tensor.View
	TrainsExperts bool
}

func (a *backwardArguments) backward() *moe.Backward {
	b := &moe.Backward{Gradient: a.Gradient, TrainsExperts: a.TrainsExperts, Options: a.options()}
	a.copyTo(&b.Experts, &b.Inputs)
	return b
}

// runOrDescribe returns the outputs that a pass needs, unless it has been given those and has run.
func runOrDescribe(pass moe.Pass, given []tensor.View) ([]*tensor.View, error) {
	outputs, err := pass.Plan(make([]*tensor.View, 0, len(given)))
	if err != nil || !provide(outputs, given) {
		return outputs, err
	}
	return nil, pass.Run()
}

// forwards keeps a decode step from allocating kilobytes.
var forwards = sync.Pool{New: func() any { return new(moe.Forward) }}

// LayerForward runs one device's experts. Without the outputs that it needs, it only describes them.
func LayerForward(address int64) int64 {
	type arguments struct {
		forwardArguments
		Outputs []tensor.View
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		f := forwards.Get().(*moe.Forward)
		needed, err := runOrDescribe(a.describe(f), a.Outputs)
		if needed == nil { // or else the result points into it
			forwards.Put(f)
		}
		return needed, err
	})
}

// LayerBackward is the same for the backward pass.
func LayerBackward(address int64) int64 {
	type arguments struct {
		backwardArguments
		Outputs []tensor.View
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) { return runOrDescribe(a.backward(), a.Outputs) })
}

// groupArguments are those of a moe.Group.
type groupArguments struct {
	onBuffer
	Ticket, Layer, GraphTokens, RingSms int
	Decodes, DecodeGraphs, Captured     bool
}

func (a *groupArguments) start(b *buffer, pass func(*moe.Group) error) (ep.Need, error) {
	group := moe.Group{
		Buffer: b.Buffer, Layer: a.Layer, Decodes: a.Decodes, RingSMs: a.RingSms,
		Captured: a.Captured, GraphTokens: a.GraphTokens, DecodeGraphs: a.DecodeGraphs,
	}
	return b.startPass(a.Ticket, func(client ep.Client) error {
		group.Client = client
		return pass(&group)
	})
}

// StartGroupForward begins the collective pass, which Continue takes to its end.
func StartGroupForward(address int64) int64 {
	type arguments struct {
		groupArguments
		forwardArguments
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		f := a.describe(new(moe.Forward))
		return a.start(b, func(g *moe.Group) error { return g.Forward(f) })
	})
}

// StartGroupBackward begins the collective pass, which Continue takes to its end.
func StartGroupBackward(address int64) int64 {
	type arguments struct {
		groupArguments
		backwardArguments
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		backward := a.backward()
		return a.start(b, func(g *moe.Group) error { return g.Backward(backward) })
	})
}

// FastCountGroupCalls returns the number of the exchange's calls in a collective pass.
func FastCountGroupCalls(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Decodes, Backward bool }) (int, error) { return moe.Calls(a.Decodes, a.Backward), nil })
}
