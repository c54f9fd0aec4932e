package moe

import (
	"cmp"
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// MaxSharedExperts follows from a token having a top-k slot for each.
//
//python:export
const MaxSharedExperts = MaxTopK

// WithShared is a Pass of a layer that has shared experts, which every token takes. Its parts are both a Forward or both
// a Backward, of the same tokens. The shared experts' sums are rounded to BF16, and then join the routed experts', whose
// pass has the result. That must have no Addend, and neither may be OutInWorkspace.
type WithShared struct {
	Routed LocalPass
	Shared LocalPass // with the Inputs of SharedInputs

	workspace tensor.View // on one device, where the parts use it in turn
}

// LocalPass is a *Forward or a *Backward.
type LocalPass interface {
	Pass
	check() error
	ends() passEnds
	runOn(g *Group, checkErr error, shared LocalPass) error
}

// passEnds are the fields by which two passes are joined.
type passEnds struct {
	sums, addend, workspace *tensor.View
	options                 *Options
}

func (f *Forward) ends() passEnds  { return passEnds{&f.Out, &f.Addend, &f.Workspace, &f.Options} }
func (b *Backward) ends() passEnds { return passEnds{&b.OfTokens, &b.Addend, &b.Workspace, &b.Options} }

// SharedInputs send each token to all of some experts. The weights are [tokens, experts], and optional in a Forward.
func SharedInputs(e *Experts, tokens *Rows, weights *tensor.View) Inputs {
	x := &tokens.Values
	slots := tensor.Describe("the shared experts' slots", x.Device, tensor.Int32, x.Size(-2), e.count())
	return Inputs{Tokens: *tokens, TopKIdx: slots, TopKWeights: *weights, AllExperts: true}
}

// planShared keeps the names of the shared experts' outputs apart from the routed ones'. It leaves some of them out.
func planShared(shared LocalPass, outputs []*tensor.View, unwanted ...*tensor.View) ([]*tensor.View, error) {
	own, err := shared.Plan(nil)
	for _, output := range own {
		if !slices.Contains(unwanted, output) {
			output.Name, outputs = "shared_"+output.Name, append(outputs, output)
		}
	}
	return outputs, err
}

// Plan is that of a Pass. The shared experts' sums are written where the result will be, so they need no memory.
func (w *WithShared) Plan(outputs []*tensor.View) ([]*tensor.View, error) {
	routed, shared := w.Routed.ends(), w.Shared.ends()
	outputs, err := w.Routed.Plan(outputs)
	if err == nil {
		outputs, err = planShared(w.Shared, outputs, shared.sums, shared.workspace)
	}
	if err != nil {
		return nil, err
	}
	bytes := max(routed.workspace.Count(), shared.workspace.Count())
	w.workspace = tensor.Describe("workspace", routed.workspace.Device, tensor.Uint8, bytes)
	outputs[slices.Index(outputs, routed.workspace)] = &w.workspace
	return outputs, nil
}

// Run is that of a Pass.
func (w *WithShared) Run() error {
	routed, shared := w.Routed.ends(), w.Shared.ends()
	routed.workspace.Data, shared.workspace.Data, shared.sums.Data = w.workspace.Data, w.workspace.Data, routed.sums.Data
	if err := w.Shared.Run(); err != nil {
		return err
	}
	*routed.addend = *routed.sums
	err := w.Routed.Run()
	*routed.addend = tensor.View{}
	return err
}

// RunOn is that of a Pass. Every rank has the shared experts, and runs them on its own tokens during the dispatch. The
// combine then takes their sums as its bias.
func (w *WithShared) RunOn(g *Group) error {
	return w.Routed.runOn(g, cmp.Or(w.Routed.check(), w.Shared.check()), w.Shared)
}

// duringDispatch runs any shared experts while some steps send the rows, and sets the combine's bias to their sums. On a
// GPU they go on the side stream, and their GEMMs leave the exchange its SMs. The CPU only runs them first.
func (s *steps) duringDispatch(shared LocalPass, bias *tensor.View, dispatch func()) {
	if shared == nil {
		dispatch()
		return
	}
	own := shared.ends()
	var device *cuda.Device
	if s.err == nil && s.hasSideStream() {
		device, s.err = cuda.Get(int(s.Buffer.Device))
	}
	if device != nil {
		spareSMs := max(device.SMs-s.RingSMs, device.SMs/2)
		own.options.Stream, own.options.SMs = s.SideStream, min(cmp.Or(s.SMs, spareSMs), spareSMs)
	}
	// The memory belongs to the pass's stream, so it is taken before the side stream waits for that.
	s.allocate(planShared(shared, nil))
	*bias = *own.sums
	if device != nil && s.err == nil {
		s.order(device, s.SideStream, s.Stream)
		// After an error too: the memory is about to be freed, and a graph capture cannot end without it.
		defer s.order(device, s.Stream, s.SideStream)
	}
	s.do(func(*Options) error { return shared.Run() })
	dispatch()
}

func (s *steps) hasSideStream() bool { return s.SideStream != 0 && s.SideStream != s.Stream }

// order makes a stream wait for what another has queued, even after an error.
func (s *steps) order(device *cuda.Device, later, earlier cuda.Stream) {
	s.err = cmp.Or(s.err, device.Do(func() error { return later.Wait(earlier) }))
}
