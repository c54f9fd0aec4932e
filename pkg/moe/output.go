package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// Output applies a Form's DownBias and norm to the BF16 results of the second GEMM, in place.
type Output struct {
	Form    *Form
	Results Rows
	Kept    tensor.View // optional: where the GEMM's results are instead, and stay as they are
	Ends    tensor.View // each expert's end row
}

func (o *Output) check() (c tensor.Check, count, width int) {
	x := &o.Results.Values
	c, count, width = tensor.CheckOn(x.Device, x.Name), x.Size(-2), x.Size(-1)
	c.Kind(x, tensor.BFloat16, 2)
	o.Results.check(&c, count, width, false)
	checkEnds(&c, &o.Ends, count)
	o.Form.checkOutput(&c, o.Ends.Count(), width)
	return c, count, width
}

func (o *Output) params() *outputParams {
	x := &o.Results.Values
	return &outputParams{
		kept:    KeptRows{Values: o.Kept}.or(&o.Results, &tensor.View{}).params(),
		results: paramsOf(&o.Results), bias: vectorsParamsOf(&o.Form.DownBias), normWeight: vectorsParamsOf(&o.Form.NormWeight),
		ends: endsParamsOf(&o.Ends, x.Size(-2)), width: int32(x.Size(-1)), norm: o.Form.Norm,
	}
}

func (o *Output) vectorsOf(row int) (bias, normWeight cpu.Vector) {
	expert := expertOf(&o.Ends, row)
	return vectorOf(&o.Form.DownBias, expert), vectorOf(&o.Form.NormWeight, expert)
}

// Run rewrites the Results.
func (o *Output) Run(options *Options) error {
	c, count, _ := o.check()
	if c.Err != nil || count == 0 {
		return c.Err
	}
	if device := o.Results.Values.Device; device != tensor.CPU {
		return formsProgram.launch("finish_output", device, grid{units: count, fillsSMs: true}, options, unsafe.Pointer(o.params()))
	}
	cpu.Parallel(rowsInUse(&o.Ends, count), func(row int) {
		bias, normWeight := o.vectorsOf(row)
		results := rowOf[uint16](&o.Results.Values, row)
		if o.Kept.Present() {
			copy(results, rowOf[uint16](&o.Kept, row))
		}
		cpu.FinishRow(results, bias, normWeight, o.Form.Norm)
	})
	return nil
}

// OutputBackward has the gradients of an Output whose rows are then multiplied by their slots' Weights.
type OutputBackward struct {
	// With a norm, the Results of Output become the rows whose sum is its weight's gradient.
	Output Output
	Kept   KeptRows // the GEMM's results
	// Gradients are those of each row's token. They become those of the Results, so they then include the Weights.
	Gradients                           Rows
	Positions, Weights, WeightGradients tensor.View
}

// Run works on the rows that Positions, which must come from a packing, leads to.
func (b *OutputBackward) Run(options *Options) error {
	o := &b.Output
	c, count, width := o.check()
	c.Kind(&b.Gradients.Values, tensor.BFloat16, 2)
	b.Gradients.check(&c, count, width, false)
	checkSlots(&c, &b.Positions, &b.Weights, &b.WeightGradients, true)
	if c.Err != nil || b.Positions.Count() == 0 {
		return c.Err
	}
	if device := o.Results.Values.Device; device != tensor.CPU {
		params := o.params()
		params.kept = b.Kept.params()
		params.gradients, params.slots = paramsOf(&b.Gradients), slotsParamsOf(&b.Positions, &b.Weights, &b.WeightGradients)
		return formsProgram.launch("finish_output_backward", device, grid{units: params.slots.count}, options, unsafe.Pointer(params))
	}
	forEachSlot(&b.Positions, &b.Weights, &b.WeightGradients, func(slot, row int, weight float32) float32 {
		bias, normWeight := o.vectorsOf(row)
		results, gradients := b.Kept.copyTo(rowOf[uint16](&o.Results.Values, row), slot), rowOf[uint16](&b.Gradients.Values, row)
		return cpu.FinishBackwardRow(results, gradients, weight, bias, normWeight, o.Form.Norm)
	})
	return nil
}
