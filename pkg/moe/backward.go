package moe

import (
	"cmp"
	"errors"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// kAlignment is that of an expert's first row, where rows are the K of a weight gradient.
const kAlignment = 128

// Backward has the gradients of a Forward of BF16 experts. It packs the tokens again and repeats the first GEMM, so the
// forward pass keeps nothing but its inputs.
type Backward struct {
	Experts Experts
	Inputs
	Gradient      tensor.View // of the forward pass's Out
	Addend        tensor.View // optional: joins OfTokens as a Forward's joins its Out
	TrainsExperts bool
	Options

	OfTokens, OfWeights tensor.View
	OfGateUp, OfDown    tensor.View // if it TrainsExperts
	Workspace           tensor.View

	packing                       packing
	rowGradients                  Rows
	activation                    ActivationBackward
	gateUp, ofActivations, ofRows gemm.Problem
	gateUpGradient, downGradient  gemm.Problem
	copyRoom                      tensor.View
}

func (b *Backward) check() error {
	if b.Experts.Down.fp8() {
		return errors.New("the layer's experts are FP8 or MXFP4, but only BF16 ones have a backward pass")
	}
	if b.Experts.isInterleaved() || !b.Experts.Swiglu.IsPlain() {
		return errors.New("the experts are interleaved or their Swiglu has more than a limit, but only plain ones have a backward pass")
	}
	if !b.TopKWeights.Present() {
		return errors.New("TopKWeights is absent, but a backward pass needs it, even with AllExperts")
	}
	err := cmp.Or(b.checkPlain(&b.Experts, kAlignment), b.checkLikeTokens(&b.Gradient))
	if err == nil && b.Addend.Present() {
		err = b.checkLikeTokens(&b.Addend)
	}
	return err
}

// Plan is that of a Pass.
func (b *Backward) Plan(outputs []*tensor.View) ([]*tensor.View, error) {
	if err := b.check(); err != nil {
		return nil, err
	}
	like := func(name string, v *tensor.View) tensor.View {
		return tensor.Describe(name, v.Device, v.DType, v.Shape[:v.Dims]...)
	}
	b.OfTokens, b.OfWeights = like("values", &b.Gradient), like("weights", &b.TopKWeights)
	b.OfGateUp, b.OfDown = like("gate_up", &b.Experts.GateUp.Values), like("down", &b.Experts.Down.Values)
	b.Workspace = tensor.View{Device: b.Gradient.Device}
	b.Workspace = b.layOut()
	outputs = append(outputs, &b.OfTokens, &b.OfWeights, &b.Workspace)
	if b.TrainsExperts {
		outputs = append(outputs, &b.OfGateUp, &b.OfDown)
	}
	return outputs, nil
}

func (b *Backward) layOut() tensor.View {
	w := workspace{device: b.Workspace.Device, base: b.Workspace.Data}
	p, e := &b.packing, &b.Experts
	p.layOut(&w, &b.Inputs, e.count(), kAlignment)
	p.rows, p.zeroesGaps = w.takeRows("the rows", 0, p.capacity, e.hidden()), true
	b.rowGradients = w.takeRows("the rows' gradients", 0, p.capacity, e.hidden())
	gateUp := w.takeRows("the gates and ups", 0, p.capacity, 2*e.intermediate())
	activations := w.takeRows("the activations", 0, p.capacity, e.intermediate())

	byRows := func(problem *gemm.Problem, a *Rows, weights tensor.View, d *Rows) {
		describeGEMM(problem, a, &Weights{Values: weights}, &d.Values, &p.ends, kAlignment, b.likelySlots())
		problem.ZeroesGaps = true
	}
	alongK := func(left, right *Rows, d *tensor.View) gemm.Problem {
		return gemm.Problem{
			Form: gemm.KGroupedPsum, A: gemm.Operand{Values: left.Values.Transposed()}, B: gemm.Operand{Values: right.Values.Transposed()}, D: *d,
			Layout: p.ends, Alignment: kAlignment,
		}
	}
	byRows(&b.gateUp, &p.rows, e.GateUp.Values, &gateUp)
	byRows(&b.ofActivations, &b.rowGradients, e.Down.Values.Transposed(), &activations)
	// The gates and ups become their own gradient, and the activations' gradient becomes the weighted activations.
	b.activation = ActivationBackward{
		GateUp: gateUp, Gradients: activations, Positions: p.positions, Weights: b.TopKWeights, WeightGradients: b.OfWeights, Swiglu: e.Swiglu,
	}
	b.downGradient, b.gateUpGradient = alongK(&b.rowGradients, &activations, &b.OfDown), alongK(&gateUp, &p.rows, &b.OfGateUp)
	byRows(&b.ofRows, &gateUp, e.GateUp.Values.Transposed(), &b.rowGradients) // which nothing needs by then

	problems := []*gemm.Problem{&b.gateUp, &b.ofActivations, &b.ofRows}
	if b.TrainsExperts {
		problems = append(problems, &b.downGradient, &b.gateUpGradient)
	}
	b.copyRoom = w.takeCopyRoom(problems...)
	return w.describe()
}

// Run is that of a Pass.
func (b *Backward) Run() error {
	b.layOut()
	s, p := &steps{Options: &b.Options}, &b.packing
	p.pack(s, &b.Tokens, &p.rows)
	p.pack(s, &Rows{Values: b.Gradient}, &b.rowGradients)
	s.runGEMM(&b.gateUp, &b.copyRoom, false)
	s.runGEMM(&b.ofActivations, &b.copyRoom, false)
	s.do(b.activation.Run)
	if b.TrainsExperts {
		s.runGEMM(&b.downGradient, &b.copyRoom, false)
		s.runGEMM(&b.gateUpGradient, &b.copyRoom, false)
	}
	s.runGEMM(&b.ofRows, &b.copyRoom, false)
	p.sum(s, &b.rowGradients.Values, &tensor.View{}, &b.Addend, &b.OfTokens)
	return s.err
}
