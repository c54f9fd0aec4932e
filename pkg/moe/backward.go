package moe

import (
	"cmp"
	"errors"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// kAlignment is that of an expert's first row, where rows are the K of a weight gradient.
const kAlignment = 128

// Backward has the gradients of a Forward. It packs the tokens again and repeats the first GEMM, so the
// forward pass keeps nothing but its inputs. If the experts have an Output step, it repeats the second GEMM too.
// FP8 and MXFP4 experts are frozen: it widens them to BF16 in its workspace, and is then the pass of those BF16 experts.
type Backward struct {
	Experts Experts
	Inputs
	Gradient      tensor.View // of the forward pass's Out
	Addend        tensor.View // optional: joins OfTokens as a Forward's joins its Out
	TrainsExperts bool
	Options

	OfTokens, OfWeights                    tensor.View
	OfGateUp, OfDown                       tensor.View // if it TrainsExperts
	OfGateUpBias, OfDownBias, OfNormWeight tensor.View // likewise, for those that the Form has
	Workspace                              tensor.View

	wide                          Experts // in BF16
	packing                       packing
	rowGradients                  Rows
	activation                    ActivationBackward
	gateUp, ofActivations, ofRows gemm.Problem
	gateUpGradient, downGradient  gemm.Problem
	copyRoom                      tensor.View

	// These are for an Output step.
	forwardActivation Activation
	down              gemm.Problem
	output            OutputBackward
}

func (b *Backward) check() error {
	if b.Experts.Down.fp8() && b.TrainsExperts {
		return errors.New("TrainsExperts is set, but the experts are FP8 or MXFP4, and only BF16 ones can be trained")
	}
	if b.Tokens.fp8() {
		return errors.New("the tokens are FP8, but a backward pass needs them in BF16")
	}
	if b.Experts.isInterleaved() {
		return errors.New("the experts are interleaved as Mega MoE takes them, but such ones have no backward pass")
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
	form, gateUp, down := b.Experts.Form.orPlain(), b.Experts.GateUp.Values, b.Experts.Down.Values
	if form.Transposed {
		gateUp, down = gateUp.Transposed(), down.Transposed()
	}
	b.OfGateUp, b.OfDown = like("gate_up", &gateUp), like("down", &down)
	b.OfGateUpBias, b.OfDownBias = like("gate_up_bias", &form.GateUpBias), like("down_bias", &form.DownBias)
	b.OfNormWeight = like("norm_weight", &form.NormWeight)
	b.Workspace = tensor.View{Device: b.Gradient.Device}
	b.Workspace = b.layOut()
	outputs = append(outputs, &b.OfTokens, &b.OfWeights, &b.Workspace)
	for _, gradient := range [...]*tensor.View{&b.OfGateUp, &b.OfDown, &b.OfGateUpBias, &b.OfDownBias, &b.OfNormWeight} {
		if b.TrainsExperts && gradient.Present() {
			outputs = append(outputs, gradient)
		}
	}
	return outputs, nil
}

func (b *Backward) layOut() tensor.View {
	w := workspace{device: b.Workspace.Device, base: b.Workspace.Data}
	b.wide = w.takeWidened(&b.Experts)
	p, e := &b.packing, &b.wide
	p.layOut(&w, &b.Inputs, e.count(), kAlignment)
	p.rows, p.zeroesGaps = w.takeRows("the rows", 0, p.capacity, e.hidden()), true
	b.rowGradients = w.takeRows("the rows' gradients", 0, p.capacity, e.hidden())
	gateUp := w.takeRows("the gates and ups", 0, p.capacity, e.gateUpRows())
	activations := w.takeRows("the activations", 0, p.capacity, e.intermediate())

	byRows := func(problem *gemm.Problem, a *Rows, weights tensor.View, d *Rows) {
		describeGEMM(problem, a, &Weights{Values: weights}, &d.Values, &p.ends, kAlignment, b.likelySlots())
		problem.ZeroesGaps = true
	}
	alongK := func(left, right *Rows, d *tensor.View) gemm.Problem {
		if e.Form.isTransposed() {
			left, right = right, left
		}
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
		Form: e.Form, Ends: p.ends,
	}
	b.downGradient, b.gateUpGradient = alongK(&b.rowGradients, &activations, &b.OfDown), alongK(&gateUp, &p.rows, &b.OfGateUp)
	byRows(&b.ofRows, &gateUp, e.GateUp.Values.Transposed(), &b.rowGradients) // which nothing needs by then

	problems := []*gemm.Problem{&b.gateUp, &b.ofActivations, &b.ofRows}
	if e.Form.hasOutputStep() {
		results := w.takeRows("the results", 0, p.capacity, e.hidden())
		b.forwardActivation = Activation{GateUp: gateUp, Out: activations, Swiglu: e.Swiglu, Form: e.Form, Ends: p.ends}
		byRows(&b.down, &activations, e.Down.Values, &results)
		b.output = OutputBackward{
			Output: Output{Form: e.Form, Results: results, Ends: p.ends}, Gradients: b.rowGradients,
			Positions: p.positions, Weights: b.TopKWeights, WeightGradients: b.OfWeights,
		}
		b.activation.Weights, b.activation.WeightGradients = tensor.View{}, tensor.View{}
		problems = append(problems, &b.down)
	}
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
	s.widen(&b.Experts, &b.wide) // before the packing, so that no GEMM starts up while its weights are being written
	p.pack(s, &b.Tokens, &p.rows)
	p.pack(s, &Rows{Values: b.Gradient}, &b.rowGradients)
	s.runGEMM(&b.gateUp, &b.copyRoom, false)
	if b.Experts.Form.hasOutputStep() {
		s.do(b.forwardActivation.Run)
		s.runGEMM(&b.down, &b.copyRoom, false)
		s.do(b.output.Run)
	}
	s.runGEMM(&b.ofActivations, &b.copyRoom, false)
	s.do(b.activation.Run)
	if b.TrainsExperts {
		s.runGEMM(&b.downGradient, &b.copyRoom, false)
		s.runGEMM(&b.gateUpGradient, &b.copyRoom, false)
		p.sumColumns(s, &b.activation.GateUp, &b.OfGateUpBias)
		p.sumColumns(s, &b.rowGradients, &b.OfDownBias)
		p.sumColumns(s, &b.output.Output.Results, &b.OfNormWeight)
	}
	s.runGEMM(&b.ofRows, &b.copyRoom, false)
	p.sum(s, &b.rowGradients.Values, &tensor.View{}, &b.Addend, &b.OfTokens)
	return s.err
}
