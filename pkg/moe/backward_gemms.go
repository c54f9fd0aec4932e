package moe

import (
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// wholeBlockAlignment is that of an expert's first row, where rows are the K of a weight gradient that cannot have ragged groups.
const wholeBlockAlignment = 128

// operand is a matrix of packed rows, in the two ways that the backward pass's GEMMs take it. In BF16 both are views of
// its values, and in FP8 they are casts.
type operand struct {
	values  Rows // in BF16
	rows    Rows // for a GEMM by the experts' weights
	columns Rows // transposed, for a weight gradient
}

// backwardGEMMs are the four of a backward pass, and their operands.
type backwardGEMMs struct {
	// hidden has the gradients of the results, then the tokens, and last the gradients of those.
	hidden operand
	// gateUp has the gradients of the gates and ups.
	gateUp operand
	// activations has their gradients, and then the activations times their slots' weights.
	activations operand

	gateUpWeights, downWeights   Weights // transposed
	ofActivations, ofRows        gemm.Problem
	gateUpGradient, downGradient gemm.Problem
	copyRoom                     tensor.View
}

// hasRaggedGroups says that the weight gradients need no gaps of zeros between the experts' rows.
func (b *Backward) hasRaggedGroups() bool {
	return !b.Experts.CastsToFP8 && gemm.TakesRaggedK(b.Gradient.Device)
}

// takeOperand takes the forms that FP8 needs, and otherwise views the values.
func (b *Backward) takeOperand(w *workspace, values Rows, width int, isMultipliedByWeights bool) operand {
	if !b.Experts.CastsToFP8 {
		return operand{values: values, rows: values, columns: Rows{Values: values.Values.Transposed()}}
	}
	o := operand{values: values}
	if isMultipliedByWeights {
		o.rows = w.takeRows("an operand in FP8", tensor.Float32, b.packing.capacity, width)
	}
	if b.TrainsExperts {
		o.columns = w.takeRows("a transposed operand in FP8", tensor.Float32, width, b.packing.capacity)
	}
	return o
}

// takeTransposed returns BF16 weights as the input gradients' GEMMs take them, or room for their cast.
func (b *Backward) takeTransposed(w *workspace, weights *Weights) Weights {
	transposed := weights.Values.Transposed()
	if b.Experts.CastsToFP8 {
		return w.takeFP8Weights(&transposed)
	}
	return Weights{Values: transposed}
}

func (b *Backward) layOutGEMMs(w *workspace) {
	g, p, e := &b.gemms, &b.packing, &b.wide
	g.gateUpWeights, g.downWeights = b.takeTransposed(w, &e.GateUp), b.takeTransposed(w, &e.Down)
	var gateUp Rows
	if !b.castsInActivation() {
		gateUp = w.takeRows("the gates and ups", 0, p.capacity, e.gateUpRows())
	}
	g.gateUp = b.takeOperand(w, gateUp, e.gateUpRows(), true)
	g.hidden = b.takeOperand(w, w.takeRows("the rows", 0, p.capacity, e.hidden()), e.hidden(), true)
	g.activations = b.takeOperand(w, w.takeRows("the activations", 0, p.capacity, e.intermediate()), e.intermediate(), false)

	describeGEMM(&g.ofActivations, &g.hidden.rows, &g.downWeights, &g.activations.values.Values, &p.ends, p.alignment, b.likelySlots())
	describeGEMM(&g.ofRows, &g.gateUp.rows, &g.gateUpWeights, &g.hidden.values.Values, &p.ends, p.alignment, b.likelySlots())
	g.ofActivations.ZeroesGaps = p.zeroesGaps
	g.ofActivations.Counter, g.ofRows.Counter = p.counters.Address(), p.counters.Address()+4
	problems := []*gemm.Problem{&g.ofActivations, &g.ofRows}
	if b.TrainsExperts {
		g.downGradient = b.weightGradient(&g.hidden.columns, &g.activations.columns, &b.OfDown)
		g.gateUpGradient = b.weightGradient(&g.gateUp.columns, &g.hidden.columns, &b.OfGateUp)
		problems = append(problems, &g.downGradient, &g.gateUpGradient)
	}
	g.copyRoom = w.takeCopyRoom(problems...)
}

// weightGradient is the problem whose K is each expert's rows.
func (b *Backward) weightGradient(left, right *Rows, d *tensor.View) gemm.Problem {
	if b.Experts.Form.isTransposed() {
		left, right = right, left
	}
	return gemm.Problem{
		Form: gemm.KGroupedPsum, Recipe: gemm.RowRecipe, D: *d,
		A: gemm.Operand{Values: left.Values, Scales: left.Scales}, B: gemm.Operand{Values: right.Values, Scales: right.Scales},
		Layout: b.packing.ends, Alignment: b.packing.alignment, RaggedK: b.hasRaggedGroups(), KnownCompact: true,
	}
}

// cast makes an operand's FP8 forms from its values, if it has any.
func (b *Backward) cast(s *steps, o *operand) {
	if !b.Experts.CastsToFP8 {
		return
	}
	cast := fp8Cast{in: o.values.Values, rows: o.rows, columns: o.columns, height: b.packing.capacity, ends: b.packing.ends}
	s.do(cast.run)
}

// load fills an operand from a matrix that has a row for each token. In FP8 it leaves the operand's values as they were.
func (b *Backward) load(s *steps, o *operand, tokens *tensor.View) {
	if !b.Experts.CastsToFP8 {
		b.packing.pack(s, &Rows{Values: *tokens}, &o.values)
		return
	}
	p := &b.packing
	cast := fp8Cast{in: *tokens, rows: o.rows, columns: o.columns, height: p.capacity, ends: p.ends, slots: p.slots, topK: p.TopKIdx.Size(-1)}
	s.do(cast.run)
}
