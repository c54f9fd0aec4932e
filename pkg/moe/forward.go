package moe

import (
	"cmp"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// rowAlignment is that of an expert's first row, so that its scales start on 16 bytes.
const rowAlignment = 4

// Forward packs the tokens by expert, passes them through two GEMMs, and sums them back.
type Forward struct {
	Experts Experts
	Inputs
	Options

	// Addend is optional: a BF16 row for each token, which joins its sum after the slots and before the rounding. It may
	// be Out itself.
	Addend tensor.View

	// OutInWorkspace suits sums that are only sent on. They then take the place of the activations.
	OutInWorkspace bool
	Out, Workspace tensor.View

	packing packing
	gemms   swigluGEMMs
}

// Plan is that of a Pass.
func (f *Forward) Plan(outputs []*tensor.View) ([]*tensor.View, error) {
	if err := f.checkPlain(&f.Experts, rowAlignment); err != nil {
		return nil, err
	}
	x := &f.Tokens.Values
	f.Out = tensor.Describe("values", x.Device, tensor.BFloat16, x.Size(-2), x.Size(-1))
	f.Workspace = tensor.View{Device: x.Device}
	f.Workspace = f.layOut()
	if f.OutInWorkspace {
		return append(outputs, &f.Workspace), nil
	}
	return append(outputs, &f.Out, &f.Workspace), nil
}

func (f *Forward) layOut() tensor.View {
	w := workspace{device: f.Workspace.Device, base: f.Workspace.Data}
	p := &f.packing
	p.layOut(&w, &f.Inputs, f.Experts.count(), rowAlignment)
	results := w.take("the results", tensor.BFloat16, p.capacity, f.Experts.hidden())
	p.rows = Rows{Values: results} // overwriting them spares L2 from writing them back
	if f.Experts.Down.fp8() {
		p.rows.Values.DType, p.rows.Scales = tensor.E4M3, w.takeScales(tensor.Float32, p.capacity, f.Experts.hidden())
	}

	afterwards := w
	f.gemms.layOut(&w, &f.Experts, &p.rows, &results, &p.ends, f.likelySlots())
	if f.OutInWorkspace {
		afterwards.place(&f.Out)
		w.used = max(w.used, afterwards.used)
	}
	return w.describe()
}

// Run is that of a Pass.
func (f *Forward) Run() error {
	f.layOut()
	s := steps{Options: &f.Options}
	f.packing.pack(&s, &f.Tokens, &f.packing.rows)
	f.gemms.run(&s)
	f.packing.sum(&s, &f.gemms.down.D, &f.TopKWeights, &f.Addend, &f.Out)
	return s.err
}

// swigluGEMMs pass packed rows through their experts. The first has SwiGLU as its epilogue.
type swigluGEMMs struct {
	gateUp, down gemm.Problem
	copyRoom     tensor.View
}

func (g *swigluGEMMs) layOut(w *workspace, e *Experts, rows *Rows, results, ends *tensor.View, likelySlots int) {
	activations := w.takeRows("the activations", e.Down.Scales.DType, results.Size(-2), e.intermediate())
	describeGEMM(&g.gateUp, rows, &e.GateUp, &activations.Values, ends, rowAlignment, likelySlots)
	g.gateUp.Gating = gemm.Gating{On: true, Limit: e.Limit, Scales: activations.Scales}
	describeGEMM(&g.down, &activations, &e.Down, results, ends, rowAlignment, likelySlots)
	g.copyRoom = w.takeCopyRoom(&g.gateUp, &g.down)
}

func (g *swigluGEMMs) run(s *steps) {
	s.runGEMM(&g.gateUp, &g.copyRoom, false)
	s.runGEMM(&g.down, &g.copyRoom, true)
}

// describeGEMM makes the problem of packed rows, each by its expert's matrix.
func describeGEMM(p *gemm.Problem, a *Rows, b *Weights, d, ends *tensor.View, alignment, likelySlots int) {
	*p = gemm.Problem{
		Form: gemm.Psum, A: gemm.Operand{Values: a.Values, Scales: a.Scales}, B: gemm.Operand{Values: b.Values, Scales: b.Scales}, D: *d,
		Layout: *ends, Alignment: alignment, ExpectedM: tensor.CeilDiv(likelySlots, ends.Count()),
	}
}

// likelySlots is about how many top-k slots have an expert.
func (in *Inputs) likelySlots() int { return cmp.Or(in.Slots, in.ExpectedSlots, in.TopKIdx.Count()) }
