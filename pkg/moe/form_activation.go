package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// checkActivationRows returns the number of rows, and of activations in each.
func (f *Form) checkActivationRows(swiglu gemm.Swiglu, gateUp, activations *Rows, ends *tensor.View) (c tensor.Check, count, width int) {
	x := &gateUp.Values
	c, count, width = tensor.CheckOn(x.Device, x.Name), x.Size(-2), activations.Values.Size(-1)
	c.Kind(x, tensor.BFloat16, 2)
	gateUp.check(&c, count, f.inputsPerActivation()*width, false)
	activations.check(&c, count, width, false)
	checkEnds(&c, ends, count)
	swiglu.Check(&c)
	f.checkActivation(&c, swiglu, ends.Count(), width)
	return c, count, width
}

func (f *Form) activationParams(swiglu gemm.Swiglu, gateUp, activations *Rows, ends *tensor.View) *formActivationParams {
	return &formActivationParams{
		gateUp: paramsOf(gateUp), activations: paramsOf(activations), bias: vectorsParamsOf(&f.GateUpBias),
		ends: endsParamsOf(ends, gateUp.Values.Size(-2)), width: int32(activations.Values.Size(-1)), form: f.activationForm(swiglu),
	}
}

// runForm is Run for a Form that has an activation of its own.
func (a *Activation) runForm(options *Options) error {
	f := a.Form
	c, count, width := f.checkActivationRows(a.Swiglu, &a.GateUp, &a.Out, &a.Ends)
	if a.RoundsScales || a.Interleaved || a.Weights.Present() {
		c.Failf("the activation has RoundsScales, Interleaved or Weights, but then it must be SwiGLU without a bias")
	}
	if c.Err != nil || count == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		params := f.activationParams(a.Swiglu, &a.GateUp, &a.Out, &a.Ends)
		return formsProgram.launch("activate_form", device, grid{units: strips(count, width), fillsSMs: true}, options, unsafe.Pointer(params))
	}
	form := f.activationForm(a.Swiglu)
	cpu.Parallel(rowsInUse(&a.Ends, count), func(row int) {
		values := make([]uint16, width)
		cpu.ActivateRow(rowOf[uint16](&a.GateUp.Values, row), values, vectorOf(&f.GateUpBias, expertOf(&a.Ends, row)), form)
		a.Out.write(row, values, false)
	})
	return nil
}

// runForm is Run for all that plain SwiGLU's kernel does not take.
func (a *ActivationBackward) runForm(options *Options) error {
	f := a.Form.orPlain()
	c, _, _ := f.checkActivationRows(a.Swiglu, &a.GateUp, &a.Gradients, &a.Ends)
	c.Kind(&a.Gradients.Values, tensor.BFloat16, 2)
	checkSlots(&c, &a.Positions, &a.Weights, &a.WeightGradients, false)
	if c.Err != nil || a.Positions.Count() == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		params := f.activationParams(a.Swiglu, &a.GateUp, &a.Gradients, &a.Ends)
		params.kept = a.Kept.or(&a.GateUp, &a.Positions).params()
		params.slots = slotsParamsOf(&a.Positions, &a.Weights, &a.WeightGradients)
		return formsProgram.launch("activate_form_backward", device, grid{units: params.slots.count}, options, unsafe.Pointer(params))
	}
	form := f.activationForm(a.Swiglu)
	forEachSlot(&a.Positions, &a.Weights, &a.WeightGradients, func(slot, row int, weight float32) float32 {
		bias := vectorOf(&f.GateUpBias, expertOf(&a.Ends, row))
		gateUp := a.Kept.copyTo(rowOf[uint16](&a.GateUp.Values, row), slot)
		return cpu.ActivateBackwardRow(gateUp, rowOf[uint16](&a.Gradients.Values, row), weight, bias, form)
	})
	return nil
}
