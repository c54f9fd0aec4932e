package moe

import (
	"moego/pkg/gemm"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

var fp4Recipe = gemm.Recipe{1, scaleBlock, 1, 32}

// swigluGEMMs pass packed rows through their experts. The first has SwiGLU as its epilogue, except with FP4
// weights, whose kernel has none.
type swigluGEMMs struct {
	gateUp, down gemm.Problem
	activation   Activation // if it is no epilogue
	copyRoom     tensor.View
}

func (g *swigluGEMMs) layOut(w *workspace, e *Experts, rows *Rows, results, ends *tensor.View, likelySlots int) {
	var scalesDType tensor.DType
	if e.Down.fp8() {
		scalesDType = tensor.Float32
	}
	activations := w.takeRows("the activations", scalesDType, results.Size(-2), e.intermediate())
	describeGEMM(&g.gateUp, rows, &e.GateUp, &activations.Values, ends, rowAlignment, likelySlots)
	describeGEMM(&g.down, &activations, &e.Down, results, ends, rowAlignment, likelySlots)
	if e.Down.fp4() {
		gateUp := w.takeRows("the gates and ups", 0, results.Size(-2), 2*e.intermediate())
		g.gateUp.D, g.activation = gateUp.Values, Activation{GateUp: gateUp, Out: activations, Limit: e.Limit}
		g.gateUp.Recipe, g.down.Recipe = fp4Recipe, fp4Recipe
	} else {
		g.gateUp.Gating = gemm.Gating{On: true, Limit: e.Limit, Scales: activations.Scales}
	}
	g.copyRoom = w.takeCopyRoom(&g.gateUp, &g.down)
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

// describeGEMM makes the problem of packed rows, each by its expert's matrix.
func describeGEMM(p *gemm.Problem, a *Rows, b *Weights, d, ends *tensor.View, alignment, likelySlots int) {
	*p = gemm.Problem{
		Form: gemm.Psum, A: gemm.Operand{Values: a.Values, Scales: a.Scales}, B: gemm.Operand{Values: b.Values, Scales: b.Scales}, D: *d,
		Layout: *ends, Alignment: alignment, ExpectedM: tensor.CeilDiv(likelySlots, ends.Count()),
	}
}
