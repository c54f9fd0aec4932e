package einsum

import (
	"strings"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

const maxSize = 1 << 30 // as in a GEMM

func shapeOf(v *tensor.View) string { return tensor.List(v.Shape[:v.Dims]) }

// Arguments are a GEMM's, but as the caller holds them.
type Arguments struct {
	A, B   gemm.Operand
	Recipe gemm.Recipe
	C, D   tensor.View
}

func (a *Arguments) fp8() bool { return a.A.Scales.Present() }

func (a *Arguments) recipe() gemm.Recipe {
	switch {
	case a.Recipe != gemm.Recipe{}:
		return a.Recipe
	case a.B.Scales.DType == tensor.Int32:
		return gemm.RowRecipe
	}
	return gemm.BlockRecipe
}

func (a *Arguments) checkKinds(operandDims, outputDims int) tensor.Check {
	c, dtype := tensor.CheckOn(a.A.Values.Device, a.A.Values.Name), tensor.BFloat16
	if a.fp8() {
		dtype = tensor.E4M3
	}
	for _, v := range [...]*tensor.View{&a.A.Values, &a.B.Values} {
		c.Kind(v, dtype, operandDims)
		for _, size := range v.Shape[:v.Dims] {
			if size > maxSize {
				c.Failf("%s has shape %s, but no size may be above %d", v.Name, shapeOf(v), maxSize)
			}
		}
	}
	if a.D.DType != tensor.BFloat16 && a.D.DType != tensor.Float32 {
		c.Failf("d has dtype %v, but must have dtype bfloat16 or float32", a.D.DType)
	}
	c.Kind(&a.D, a.D.DType, outputDims)
	return c
}

// vectorElements is the number of d's elements in the unit that a GEMM writes.
func (a *Arguments) vectorElements() int { return tensor.VectorBytes / a.D.DType.Bytes() }

// checkScales takes the letters of the operand's dimensions, and the extent of a scale along those of its rows and of K.
func checkScales(c *tensor.Check, o *gemm.Operand, letters string, rowLetter, kLetter byte, rows, kSize int) {
	c.Range("an entry of the recipe", max(rows, kSize), 1, maxSize)
	if c.Err != nil {
		return
	}
	dtype := tensor.Float32
	if o.Scales.DType == tensor.Int32 {
		dtype, kSize = tensor.Int32, 4*kSize
		if rows != 1 {
			c.Failf("%s has dtype int32 and the recipe gives a scale %d rows, but packed scales must have one", o.Scales.Name, rows)
		}
	}
	shape := o.Values.Shape
	rowDim, kDim := strings.IndexByte(letters, rowLetter), strings.IndexByte(letters, kLetter)
	shape[rowDim], shape[kDim] = tensor.CeilDiv(shape[rowDim], rows), tensor.CeilDiv(shape[kDim], kSize)
	c.Shape(&o.Scales, dtype, shape[:len(letters)]...)
}

// checkOutput applies a GEMM's rules for c and d, none of which depends on the order of all but the last dimension.
func (a *Arguments) checkOutput(c *tensor.Check) {
	d := &a.D
	c.Multiple("the last size of d", d.Size(-1), a.vectorElements())
	c.AlignedRows(d)
	c.NoOverlap(d)
	if !a.C.Present() {
		return
	}
	c.Shape(&a.C, d.DType, d.Shape[:d.Dims]...)
	if a.C.Data != d.Data && a.C.MayOverlap(d) {
		c.Failf("c at address %#x overlaps d at %#x, but must be d or lie apart from it", a.C.Address(), d.Address())
	}
	for i := -d.Dims; i < 0 && a.C.Data == d.Data; i++ {
		if a.C.Stride(i) != d.Stride(i) {
			c.Failf("c starts where d does with strides %s, but then must have d's strides %s",
				tensor.List(a.C.Strides[:a.C.Dims]), tensor.List(d.Strides[:d.Dims]))
		}
	}
}
