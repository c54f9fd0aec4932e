package cpu

// #include "forms.h"
import "C"

import "unsafe"

// Vector is a bias or a norm's weight, in BF16 or FP32. One with no Values is absent.
type Vector struct {
	Values  unsafe.Pointer
	Stride  int // in elements
	IsFloat bool
}

func (v Vector) toC() C.Vector {
	return C.Vector{values: v.Values, stride: C.int64_t(v.Stride), is_float: C.bool(v.IsFloat)}
}

// ActivationForm is the activation of a moe.Form as the kernels take it, a GPU's too.
type ActivationForm struct {
	Function            int32
	GateLimit, UpLimit  float32
	Alpha, Beta         float32
	GateCap, UpCap      float32 // 0 for none
	IsGated, Alternates bool
}

func (f ActivationForm) toC() C.ActivationForm {
	return C.ActivationForm{
		function: C.int(f.Function), gate_limit: C.float(f.GateLimit), up_limit: C.float(f.UpLimit), alpha: C.float(f.Alpha),
		beta: C.float(f.Beta), gate_cap: C.float(f.GateCap), up_cap: C.float(f.UpCap), is_gated: C.bool(f.IsGated),
		alternates: C.bool(f.Alternates),
	}
}

// NormForm is an RMS norm, apart from its weight.
type NormForm struct {
	Epsilon     float32
	Offset      float32 // is added to the weight
	ScalesInput bool    // the weight multiplies the norm's input, and not its output
}

func (f NormForm) toC() C.NormForm {
	return C.NormForm{epsilon: C.float(f.Epsilon), offset: C.float(f.Offset), scales_input: C.bool(f.ScalesInput)}
}

// ActivateRow adds the bias to a BF16 row of gates and ups, or of ups alone, and writes their activations.
func ActivateRow(gateUp, out []uint16, bias Vector, form ActivationForm) {
	C.activate_row((*C.uint16_t)(&gateUp[0]), (*C.uint16_t)(&out[0]), C.int(len(out)), bias.toC(), form.toC())
}

// ActivateBackwardRow is to ActivateRow as SwigluBackwardRow is to SwigluRow.
func ActivateBackwardRow(gateUp, gradients []uint16, weight float32, bias Vector, form ActivationForm) float32 {
	return float32(C.activate_backward_row((*C.uint16_t)(&gateUp[0]), (*C.uint16_t)(&gradients[0]), C.int(len(gradients)),
		C.float(weight), bias.toC(), form.toC()))
}

// FinishRow adds the bias to a BF16 row in place, and then applies the norm if that has a weight.
func FinishRow(row []uint16, bias, normWeight Vector, norm NormForm) {
	C.finish_row((*C.uint16_t)(&row[0]), C.int(len(row)), bias.toC(), normWeight.toC(), norm.toC())
}

// FinishBackwardRow takes the gradients of a row that is finished and then weighted. They become those of the row, and
// the row becomes its term of the gradient of any normWeight. It returns the gradient of the weight.
func FinishBackwardRow(row, gradients []uint16, weight float32, bias, normWeight Vector, norm NormForm) float32 {
	return float32(C.finish_backward_row((*C.uint16_t)(&row[0]), (*C.uint16_t)(&gradients[:len(row)][0]), C.int(len(row)),
		C.float(weight), bias.toC(), normWeight.toC(), norm.toC()))
}
