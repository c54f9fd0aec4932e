package moe

import (
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// Weights are Rows with a matrix for each expert.
type Weights = Rows

// fp4 says that weights are MXFP4: two values to a byte along their rows, and an exponent for each 32, four to a word.
// Their experts take FP8 rows, as FP8 ones do.
func (w *Weights) fp4() bool { return w.fp8() && w.Values.DType == tensor.Int8 }

func (w *Weights) valuesPerElement() int {
	if w.fp4() {
		return 2
	}
	return 1
}

func checkFP4Weights(c *tensor.Check, w *Weights) {
	v := &w.Values
	c.Kind(v, tensor.Int8, 3)
	if v.Stride(-1) != 1 {
		c.Failf("%s has strides %s, but the last must be 1, since FP4 values are paired along it", v.Name, tensor.List(v.Strides[:v.Dims]))
	}
	c.Shape(&w.Scales, tensor.Int32, v.Size(-3), v.Size(-2), tensor.CeilDiv(2*v.Size(-1), scaleBlock))
}

// checkWeights takes a matrix for each expert: BF16, MXFP4, or FP8 with a scale for each 128 x 128 values. Interleaved FP8
// may have exponents instead.
func (e *Experts) checkWeights(c *tensor.Check, w *Weights) {
	v := &w.Values
	if !w.fp8() {
		c.Kind(v, tensor.BFloat16, 3)
		return
	}
	if w.fp4() {
		checkFP4Weights(c, w)
		return
	}
	c.Kind(v, tensor.E4M3, 3)
	if w.hasExponents() && e.isInterleaved() {
		c.Shape(&w.Scales, tensor.Int32, v.Size(-3), v.Size(-2), v.Size(-1)/scaleBlock)
		return
	}
	shape := [3]int{v.Size(-3), tensor.CeilDiv(v.Size(-2), scaleBlock), tensor.CeilDiv(v.Size(-1), scaleBlock)}
	if s := &w.Scales; s.Dims != len(shape) || [3]int(s.Shape[:3]) != shape {
		c.Failf("%s has shape %s, but must have shape %s, a scale for each block of 128 x 128",
			s.Name, tensor.List(s.Shape[:s.Dims]), tensor.List(shape[:]))
	}
	c.Kind(&w.Scales, tensor.Float32, 3)
}

// Experts are a layer's networks. Any strides will do, since a GEMM copies what it cannot read in place.
type Experts struct {
	GateUp, Down Weights
	Swiglu       gemm.Swiglu
	Form         *Form // nil for SwiGLU without biases

	// CastsToFP8 has every pass cast BF16 weights and rows to FP8, and multiply those, by DeepSeek-V3's recipe. The weights'
	// rows or their columns must then be aligned.
	CastsToFP8 bool

	// Interleaving is that of GateUp. If there is any, the weights are as Mega MoE takes them: exponents are then shuffled.
	Interleaving gemm.Interleaving

	repeatsExponents bool // see gemm.Operand
}

func (e *Experts) isInterleaved() bool { return e.Interleaving != gemm.NotInterleaved }

func (e *Experts) count() int        { return e.Down.Values.Size(-3) }
func (e *Experts) hidden() int       { return e.Down.Values.Size(-2) }
func (e *Experts) intermediate() int { return e.Down.Values.Size(-1) * e.Down.valuesPerElement() }
func (e *Experts) gateUpRows() int   { return e.Form.inputsPerActivation() * e.intermediate() }

// Check names the first rule that the experts break.
func (e *Experts) Check() error {
	gateUp, down := &e.GateUp.Values, &e.Down.Values
	c := tensor.CheckOn(down.Device, down.Name)
	e.checkWeights(&c, &e.Down)
	e.checkWeights(&c, &e.GateUp)
	count, hidden, intermediate := e.count(), e.hidden(), e.intermediate()
	if shape := [3]int{count, e.gateUpRows(), hidden / e.Down.valuesPerElement()}; gateUp.DType != down.DType || [3]int(gateUp.Shape[:3]) != shape {
		c.Failf("%s is %v %s, but to go with %s must be %v %s",
			gateUp.Name, gateUp.DType, tensor.List(gateUp.Shape[:gateUp.Dims]), down.Name, down.DType, tensor.List(shape[:]))
	}
	if down.Count() == 0 || count > MaxExperts || max(hidden, intermediate) > MaxWidth { // or else the names are not worth their allocation
		c.Range("the number of experts in "+down.Name, count, 1, MaxExperts)
		c.Range("the hidden size of "+down.Name, hidden, 1, MaxWidth)
		c.Range("the intermediate size of "+down.Name, intermediate, 1, MaxWidth)
	}
	format, hiddenUnit, intermediateUnit := "BF16", laneChannels, laneChannels
	switch {
	case e.Down.fp4():
		format, hiddenUnit, intermediateUnit = "MXFP4", scaleBlock, scaleBlock
	case e.Down.fp8():
		format, hiddenUnit, intermediateUnit = "FP8", tensor.VectorBytes, scaleBlock
	}
	if hidden%hiddenUnit != 0 || intermediate%intermediateUnit != 0 {
		c.Failf("%s has a hidden size of %d and an intermediate size of %d, but in %s they must be multiples of %d and %d",
			down.Name, hidden, intermediate, format, hiddenUnit, intermediateUnit)
	}
	e.Swiglu.Check(&c)
	if e.CastsToFP8 {
		e.checkCastsToFP8(&c)
	}
	if e.Form != nil {
		e.checkForm(&c)
	}
	return c.Err
}

func (e *Experts) checkForm(c *tensor.Check) {
	if e.isInterleaved() {
		c.Failf("%s is interleaved as Mega MoE takes it, but then its experts must have no Form", e.GateUp.Values.Name)
	}
	if e.Form.Transposed && e.Down.fp8() {
		c.Failf("%s has dtype %v, but transposed weights must have dtype bfloat16", e.Down.Values.Name, e.Down.Values.DType)
	}
	e.Form.checkActivation(c, e.Swiglu, e.count(), e.intermediate())
	e.Form.checkOutput(c, e.count(), e.hidden())
}

// Inputs are a layer's, each with a row for each token.
type Inputs struct {
	Tokens               Rows // BF16, or for FP8 experts also FP8
	TopKIdx, TopKWeights tensor.View

	// AllExperts sends each token to every expert, in their order. TopKIdx then has only a shape, [tokens, experts], and
	// TopKWeights may be absent, for ones.
	AllExperts bool

	Slots         int         // at most so many top-k slots have an expert; 0 if any may
	ExpectedSlots int         // a guess, where that is not known
	Arrived       tensor.View // optional: one word, past which tokens have no expert, and a GPU does not look at them
}

// Check takes inputs as a user may give them, before they are converted. It covers the experts too, which may have been
// moved, cast or replaced since the layer was built.
func (in *Inputs) Check(e *Experts) error {
	if err := e.Check(); err != nil {
		return err
	}
	down, x, ids, weights := &e.Down.Values, &in.Tokens.Values, &in.TopKIdx, &in.TopKWeights
	c := tensor.CheckOn(down.Device, "the experts")
	if in.AllExperts {
		c = tensor.CheckOn(down.Device, down.Name)
		in.checkAllExperts(&c, e)
	}
	if in.Tokens.fp8() && (e.Down.fp8() || e.CastsToFP8) {
		c.Kind(x, tensor.E4M3, 2)
	} else {
		c.Kind(x, tensor.BFloat16, 2)
	}
	if x.Size(-1) != down.Size(-2) {
		c.Failf("the last size of %s is %d, but must be %d, the experts' hidden size", x.Name, x.Size(-1), down.Size(-2))
	}
	if in.AllExperts {
		return c.Err
	}
	if ids.DType != tensor.Int32 && ids.DType != tensor.Int64 {
		c.Failf("%s has dtype %v, but must have dtype int32 or int64", ids.Name, ids.DType)
	}
	topK := ids.Size(-1)
	c.Shape(ids, ids.DType, x.Size(-2), topK)
	c.Range("top-k, the last size of topk_idx,", topK, 1, MaxTopK)
	checkFloat(&c, weights)
	if weights.Size(-1) != topK {
		c.Failf("the last size of %s is %d, but must be %d like that of %s", weights.Name, weights.Size(-1), topK, ids.Name)
	}
	c.Shape(weights, weights.DType, x.Size(-2), topK)
	return c.Err
}

func checkFloat(c *tensor.Check, v *tensor.View) {
	if !v.DType.IsFloat() {
		c.Failf("%s has dtype %v, but must have a floating-point dtype", v.Name, v.DType)
	}
}

func (in *Inputs) checkAllExperts(c *tensor.Check, e *Experts) {
	down, x, ids, weights := &e.Down.Values, &in.Tokens.Values, &in.TopKIdx, &in.TopKWeights
	tokens, count := x.Size(-2), e.count()
	switch {
	case count > MaxSharedExperts:
		c.Failf("%s has %d experts, but may have at most %d, since each token takes them all", down.Name, count, MaxSharedExperts)
	case e.hidden() != x.Size(-1):
		c.Failf("%s has a hidden size of %d, but must have %d, the last size of %s", down.Name, e.hidden(), x.Size(-1), x.Name)
	case ids.Dims != 2 || ids.Size(-2) != tokens || ids.Size(-1) != count:
		c.Failf("%s has shape %s, but with AllExperts must have shape [%d, %d]", ids.Name, tensor.List(ids.Shape[:ids.Dims]), tokens, count)
	case weights.Present() && weights.Size(-1) != count:
		c.Failf("the last size of %s is %d, but must be %d, the number of experts in %s", weights.Name, weights.Size(-1), count, down.Name)
	case weights.Present():
		checkFloat(c, weights)
		c.Shape(weights, weights.DType, tokens, count)
	}
}

// checkPlain also requires the types and the strides that the kernels read.
func (in *Inputs) checkPlain(e *Experts, alignment int) error {
	if err := in.Check(e); err != nil {
		return err
	}
	x, topK := &in.Tokens.Values, in.TopKIdx.Size(-1)
	c := tensor.CheckOn(x.Device, x.Name)
	in.Tokens.check(&c, x.Size(-2), x.Size(-1), in.Tokens.hasExponents() && e.Down.hasExponents())
	if !in.AllExperts {
		c.Dense(&in.TopKIdx, in.TopKIdx.DType, x.Size(-2), topK)
	}
	if in.TopKWeights.Present() {
		c.Dense(&in.TopKWeights, tensor.Float32, x.Size(-2), topK)
	}
	c.Range("the number of entries of topk_idx", in.TopKIdx.Count(), 0, MaxSlots-e.count()*alignment)
	return c.Err
}

// checkLikeTokens requires a BF16 matrix of the tokens' shape, as the kernels read it.
func (in *Inputs) checkLikeTokens(v *tensor.View) error {
	x := &in.Tokens.Values
	c := tensor.CheckOn(x.Device, x.Name)
	c.Dense(v, tensor.BFloat16, x.Size(-2), x.Size(-1))
	c.AlignedRows(v)
	return c.Err
}

// checkPlain is that of the inputs, and covers the Addend too.
func (f *Forward) checkPlain(e *Experts, alignment int) error {
	if err := f.Inputs.checkPlain(e, alignment); err != nil || !f.Addend.Present() {
		return err
	}
	return f.checkLikeTokens(&f.Addend)
}

func (f *Forward) check() error { return f.checkPlain(&f.Experts, rowAlignment) }
