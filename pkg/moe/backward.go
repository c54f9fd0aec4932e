package moe

import (
	"cmp"
	"errors"

	"moego/pkg/restride"
	"moego/pkg/tensor"
)

// Backward has the gradients of a Forward. It packs the tokens again, which costs little and spares keeping their rows.
// FP8 and MXFP4 experts are frozen: it widens them to BF16 in its workspace, and passes the gradients through those.
type Backward struct {
	Experts Experts
	Inputs
	Gradient      tensor.View // of the forward pass's Out
	Kept          tensor.View // optional: the forward pass's. Without it, that pass is repeated as far as need be
	ForwardCall   int         // the forward pass's ep.Buffer.LastCounted, without which a Group does not use Kept
	Addend        tensor.View // optional: joins OfTokens as a Forward's joins its Out
	TrainsExperts bool
	Options

	OfTokens, OfWeights                    tensor.View
	OfGateUp, OfDown                       tensor.View // if it TrainsExperts
	OfGateUpBias, OfDownBias, OfNormWeight tensor.View // likewise, for those that the Form has
	Workspace                              tensor.View

	wide        Experts // in BF16
	repeated    Forward // if nothing is Kept
	packing     packing
	keptPacking packing     // only its positions, and only if the other has another alignment
	partialSums tensor.View // of the weights' gradients, if it castsInActivation
	gemms       backwardGEMMs
	output      OutputBackward // if the form has such a step
	activation  ActivationBackward
}

func (b *Backward) check() error {
	if b.Experts.Down.fp8() && b.TrainsExperts {
		return errors.New("TrainsExperts is set, but the experts are FP8 or MXFP4, and quantised ones cannot be trained")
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
	err := cmp.Or(b.checkPlain(&b.Experts, wholeBlockAlignment), b.checkLikeTokens(&b.Gradient))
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
	if err := b.checkKept(); err != nil {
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
	kept, leastBytes := b.Kept, 0
	if !kept.Present() {
		kept, leastBytes = b.layOutRepeated(&w)
	}
	b.wide = w.takeWidened(&b.Experts)
	keptPositions := b.layOutPackings(&w)
	b.layOutGEMMs(&w)

	p, e, g, parts := &b.packing, &b.wide, &b.gemms, partsOf(&kept, &b.Experts)
	b.activation = ActivationBackward{
		Kept: KeptRows{parts.gateUp, keptPositions}, GateUp: g.gateUp.values, Gradients: g.activations.values,
		Positions: p.positions, Weights: b.TopKWeights, WeightGradients: b.OfWeights, Swiglu: e.Swiglu, Form: e.Form, Ends: p.ends,
	}
	if b.castsInActivation() {
		b.partialSums = w.take("the partial sums", tensor.Float32, e.intermediate()/scaleBlock, p.capacity)
	}
	if e.Form.hasOutputStep() {
		b.output = OutputBackward{
			Output: Output{Form: e.Form, Results: w.takeRows("the results", 0, p.capacity, e.hidden()), Ends: p.ends},
			Kept:   KeptRows{parts.results, keptPositions}, Gradients: g.hidden.values,
			Positions: p.positions, Weights: b.TopKWeights, WeightGradients: b.OfWeights,
		}
		b.activation.Weights, b.activation.WeightGradients = tensor.View{}, tensor.View{}
	}
	w.used = max(w.used, leastBytes)
	return w.describe()
}

// layOutRepeated takes only what the forward pass keeps. The rest of that pass's memory is free again when it ends.
func (b *Backward) layOutRepeated(w *workspace) (kept tensor.View, leastBytes int) {
	kept = describeKept(&b.Experts, b.Gradient.Device, b.mostSlots())
	w.place(&kept)
	f := &b.repeated
	*f = Forward{Experts: b.Experts, Inputs: b.Inputs, Options: b.Options, Keeps: true, Kept: kept, onlyKeeps: true}
	f.Workspace = w.rest()
	own := f.layOut()
	return kept, w.used + own.Count()
}

// layOutPackings returns the positions of the slots in what is kept.
func (b *Backward) layOutPackings(w *workspace) (keptPositions tensor.View) {
	p, experts, alignment := &b.packing, b.Experts.count(), wholeBlockAlignment
	if b.hasRaggedGroups() {
		alignment = KeptAlignment
	}
	p.layOut(w, &b.Inputs, experts, alignment)
	p.counters = w.take("the GEMMs' counters", tensor.Int32, 2)
	p.zeroesGaps = !b.hasRaggedGroups() && !b.Experts.CastsToFP8
	if b.Experts.CastsToFP8 {
		p.slots = w.take("the rows' slots", tensor.Int32, p.capacity)
	}
	if alignment == KeptAlignment {
		return p.positions
	}
	b.keptPacking.layOut(w, &b.Inputs, experts, KeptAlignment)
	return b.keptPacking.positions
}

// Run is that of a Pass.
func (b *Backward) Run() error {
	b.layOut()
	s, p, g := &steps{Options: &b.Options}, &b.packing, &b.gemms
	if !b.Kept.Present() {
		s.err = b.repeated.Run()
	}
	b.prepare(s)
	if b.Experts.Form.hasOutputStep() {
		p.pack(s, &Rows{Values: b.Gradient}, &g.hidden.values)
		s.do(b.output.Run)
		b.cast(s, &g.hidden)
	} else {
		b.load(s, &g.hidden, &b.Gradient)
	}
	s.runGEMM(&g.ofActivations, &g.copyRoom, false)
	b.differentiateActivation(s)
	if b.TrainsExperts {
		b.differentiateExperts(s)
	}
	s.runGEMM(&g.ofRows, &g.copyRoom, true)
	p.sum(s, &g.hidden.values.Values, &tensor.View{}, &b.Addend, &b.OfTokens)
	return s.err
}

// prepare widens or casts the weights. It also numbers the slots of any packing that copies no rows, since a copy would
// have numbered them.
func (b *Backward) prepare(s *steps) {
	p, g := &b.packing, &b.gemms
	s.widen(&b.Experts, &b.wide)
	if b.Experts.CastsToFP8 {
		s.castWeights(b.Experts.GateUp.Values.Transposed(), &g.gateUpWeights)
		s.castWeights(b.Experts.Down.Values.Transposed(), &g.downWeights)
		p.number(s)
	}
	if p.alignment != KeptAlignment {
		b.keptPacking.number(s)
	}
	if p.zeroesGaps && b.TrainsExperts && p.capacity > 0 { // no other step writes this matrix's gaps
		s.do(func(o *Options) error { return restride.Zero(g.gateUp.values.Values, o.Stream) })
	}
}

func (b *Backward) differentiateExperts(s *steps) {
	p, g := &b.packing, &b.gemms
	p.sumColumns(s, &g.gateUp.values, &b.OfGateUpBias)
	p.sumColumns(s, &g.hidden.values, &b.OfDownBias)
	p.sumColumns(s, &b.output.Output.Results, &b.OfNormWeight)
	s.runGEMM(&g.downGradient, &g.copyRoom, false)
	b.load(s, &operand{values: g.hidden.values, columns: g.hidden.columns}, &b.Tokens.Values)
	s.runGEMM(&g.gateUpGradient, &g.copyRoom, false)
}
