package moe

import (
	"moego/pkg/gemm"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// gatesInGEMM says that the first GEMM can have SwiGLU as its epilogue.
func (e *Experts) gatesInGEMM(rows *Rows) bool {
	w := &e.GateUp
	switch {
	case e.Form.hasOwnActivation() || e.Form.isTransposed():
		return false
	case rows.hasExponents() || w.hasExponents() && !w.fp4():
		return false
	case w.fp4() || e.isInterleaved():
		return gemm.CanGateInterleavedOrFP4(w.Values.Device)
	}
	return true
}

// swigluGEMMs pass packed rows through their experts.
type swigluGEMMs struct {
	kept keptParts // optional, and set before they are laid out: where the GEMMs leave their results

	gateUp, down gemm.Problem
	results      tensor.View
	activation   Activation // if it is no epilogue
	output       *Output    // if the form has such a step
	copyRoom     tensor.View
}

func (g *swigluGEMMs) layOut(w *workspace, e *Experts, rows *Rows, results, ends *tensor.View, likelySlots int) {
	var scalesDType tensor.DType
	if e.Down.fp8() {
		scalesDType = tensor.Float32
	}
	activations := w.takeRows("the activations", scalesDType, results.Size(-2), e.intermediate())
	e.describeForwardGEMM(&g.gateUp, rows, &e.GateUp, &activations.Values, ends, likelySlots)
	e.describeForwardGEMM(&g.down, &activations, &e.Down, results, ends, likelySlots)
	g.results = *results
	if e.gatesInGEMM(rows) && !g.kept.gateUp.Present() {
		g.gateUp.Gating = gemm.Gating{On: true, Swiglu: e.Swiglu, Interleaving: e.Interleaving, Scales: activations.Scales}
	} else {
		gateUp := Rows{Values: g.kept.gateUp}
		if !gateUp.Values.Present() {
			gateUp = w.takeRows("the gates and ups", 0, results.Size(-2), e.gateUpRows())
		}
		g.gateUp.D = gateUp.Values
		g.activation = Activation{GateUp: gateUp, Out: activations, Swiglu: e.Swiglu, Form: e.Form, Interleaved: e.isInterleaved(), Ends: *ends}
	}
	g.output = nil
	if e.Form.hasOutputStep() {
		g.output = &Output{Form: e.Form, Results: Rows{Values: *results}, Kept: g.kept.results, Ends: *ends}
		if g.kept.results.Present() {
			g.down.D = g.kept.results
		}
	}
	g.copyRoom = w.takeCopyRoom(&g.gateUp, &g.down)
}

// layOutWeighing is layOut for activations that are multiplied by their rows' weights, and have the rows' format.
func (g *swigluGEMMs) layOutWeighing(w *workspace, e *Experts, rows *Rows, results, ends, weights *tensor.View, likelySlots int) {
	gateUp := w.takeRows("the gates and ups", 0, results.Size(-2), 2*e.intermediate())
	activations := w.takeRows("the activations", rows.Scales.DType, results.Size(-2), e.intermediate())
	e.describeForwardGEMM(&g.gateUp, rows, &e.GateUp, &gateUp.Values, ends, likelySlots)
	g.activation = Activation{GateUp: gateUp, Out: activations, Swiglu: e.Swiglu, Ends: *ends, Weights: *weights}
	e.describeForwardGEMM(&g.down, &activations, &e.Down, results, ends, likelySlots)
	g.copyRoom = w.takeCopyRoom(&g.gateUp, &g.down)
}

// setCounters gives the GEMMs two words that will be 0: see gemm.Problem.Counter.
func (g *swigluGEMMs) setCounters(counters *tensor.View) {
	g.gateUp.Counter, g.down.Counter = counters.Address(), counters.Address()+4
}

func (g *swigluGEMMs) run(s *steps) {
	if !s.tryGEMM(&g.gateUp, &g.copyRoom, false) {
		g.startLoading(s.Options)()
		s.runGEMM(&g.gateUp, &g.copyRoom, false)
	}
	if !g.gateUp.Gating.On {
		s.do(g.activation.Run)
	}
	s.runGEMM(&g.down, &g.copyRoom, true)
	if g.output != nil {
		s.do(g.output.Run)
	}
}

// startLoading compiles both kernels side by side.
func (g *swigluGEMMs) startLoading(o *Options) (wait func()) {
	if g.down.D.Device == tensor.CPU {
		return func() {}
	}
	gateUp, down, limits := g.gateUp, g.down, o.limits()
	waitForGateUp, waitForDown := jit.Beside(func() { gemm.Load(&gateUp, limits) }), jit.Beside(func() { gemm.Load(&down, limits) })
	return func() { waitForGateUp(); waitForDown() }
}

func (o *Options) limits() gemm.Limits {
	return gemm.Limits{SMs: o.SMs, RowMultiple: o.RowMultiple, ColumnMultiple: o.ColumnMultiple}
}

func (o *Options) ofGEMM(copyRoom *tensor.View, followsLargeKernel bool) gemm.Options {
	return gemm.Options{Limits: o.limits(), Stream: o.Stream, Dependent: o.Dependent, OneBlockPerSM: followsLargeKernel, Workspace: *copyRoom}
}

// tryGEMM is runGEMM if that is only a launch. It is false if the GEMM is still to be run.
func (s *steps) tryGEMM(p *gemm.Problem, copyRoom *tensor.View, followsLargeKernel bool) (isDone bool) {
	if options := s.ofGEMM(copyRoom, followsLargeKernel); s.err == nil {
		isDone, _, s.err = gemm.TryRun(p, &options)
	}
	return isDone || s.err != nil
}

// runGEMM is told whether the kernel before fills most SMs, beside which it would start.
func (s *steps) runGEMM(p *gemm.Problem, copyRoom *tensor.View, followsLargeKernel bool) {
	if !s.tryGEMM(p, copyRoom, followsLargeKernel) {
		options := s.ofGEMM(copyRoom, followsLargeKernel)
		s.err = gemm.Run(p, &options)
	}
}

// describeForwardGEMM adds the recipe that the two operands' scales have.
func (e *Experts) describeForwardGEMM(p *gemm.Problem, a *Rows, b *Weights, d, ends *tensor.View, likelySlots int) {
	describeGEMM(p, a, b, d, ends, rowAlignment, likelySlots)
	if b.hasExponents() {
		p.Recipe, p.B.Shuffled, p.B.RepeatsExponents = gemm.MXRecipe, e.isInterleaved(), e.repeatsExponents
	}
	if a.hasExponents() {
		p.Recipe[1] = 32
	}
}

// describeGEMM makes the problem of packed rows, each by its expert's matrix.
func describeGEMM(p *gemm.Problem, a *Rows, b *Weights, d, ends *tensor.View, alignment, likelySlots int) {
	*p = gemm.Problem{
		Form: gemm.Psum, A: gemm.Operand{Values: a.Values, Scales: a.Scales}, B: gemm.Operand{Values: b.Values, Scales: b.Scales}, D: *d,
		Layout: *ends, Alignment: alignment, ExpectedM: tensor.CeilDiv(likelySlots, ends.Count()),
	}
}
