package moe

import "moego/pkg/tensor"

// takeFP8Weights is room for castWeights to fill.
func (w *workspace) takeFP8Weights(of *tensor.View) Weights {
	count, rows, columns := of.Size(-3), of.Size(-2), of.Size(-1)
	return Weights{
		Values: w.take("the weights in FP8", tensor.E4M3, count, rows, columns),
		Scales: w.take("the weights' scales", tensor.Float32, count, rows/scaleBlock, columns/scaleBlock),
	}
}

// castWeights takes BF16 ones whose rows or whose columns are aligned.
func (s *steps) castWeights(in tensor.View, out *Weights) {
	stacked := func(v *tensor.View) tensor.View {
		return v.Matrix(v.Data, v.Size(-3)*v.Size(-2), v.Size(-1), v.Size(-1))
	}
	all := Rows{stacked(&out.Values), stacked(&out.Scales)}
	cast := fp8Cast{in: in, rows: all, height: in.Size(-2)}
	if !in.HasAlignedRows() {
		cast = fp8Cast{in: in.Transposed(), columns: all, height: in.Size(-1)}
	}
	s.do(cast.run)
}

// takeMultiplied returns the experts that a forward pass multiplies by: those given, or room for castExperts to fill.
func (w *workspace) takeMultiplied(e, cast *Experts) *Experts {
	if !e.CastsToFP8 {
		return e
	}
	*cast = *e
	cast.GateUp, cast.Down = w.takeFP8Weights(&e.GateUp.Values), w.takeFP8Weights(&e.Down.Values)
	return cast
}

func (s *steps) castExperts(e, cast *Experts, onlyGateUp bool) {
	if e.CastsToFP8 {
		s.castWeights(e.GateUp.Values, &cast.GateUp)
	}
	if e.CastsToFP8 && !onlyGateUp {
		s.castWeights(e.Down.Values, &cast.Down)
	}
}

func (e *Experts) checkCastsToFP8(c *tensor.Check) {
	down := &e.Down.Values
	if e.Down.fp8() || e.isInterleaved() {
		c.Failf("%s has dtype %v, but with fp8_training must have dtype bfloat16", down.Name, down.DType)
	}
	if e.hidden()%scaleBlock != 0 || e.intermediate()%scaleBlock != 0 {
		c.Failf("%s has a hidden size of %d and an intermediate size of %d, but with fp8_training they must be multiples of %d",
			down.Name, e.hidden(), e.intermediate(), scaleBlock)
	}
	for _, v := range [...]*tensor.View{&e.GateUp.Values, down} {
		if c.Err != nil {
			return
		}
		if transposed := v.Transposed(); !transposed.HasAlignedRows() {
			c.AlignedRows(v)
		}
	}
}
