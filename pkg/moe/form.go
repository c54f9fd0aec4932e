package moe

import (
	"math"
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// Function is what an activation applies to its gate, or without a gate to its only input.
type Function int32

// The functions. Their numbers are also in kernels/moe/form_functions.cuh and kernels/cpu/forms.c.
const (
	SiLU Function = iota // gate * sigmoid(Alpha * gate)
	GELU
	GELUTanh
	ReLU
	ReLU2 // the square of ReLU
)

// Form says how experts differ from SwiGLU ones without biases. A nil Form says that they do not. With the limits, Alpha
// and Beta of its gemm.Swiglu, an expert computes
//
//	gate, up = x * GateUp^T + GateUpBias, each held within its limit
//	y        = (Function(gate) * (up + Beta)) * Down^T + DownBias
//	result   = the RMS norm of y, if there is a NormWeight
//
// Activation and Output are the steps after the two GEMMs, and ActivationBackward and OutputBackward are their gradients.
type Form struct {
	Function   Function
	Ungated    bool // GateUp has only one row for each activation, which is Function of it
	Alternates bool // the rows of GateUp are a gate and its up in turn, and not all the gates first

	// Transposed says that the weights are transposed views of BF16 matrices. Their gradients then have the shapes of those.
	Transposed bool

	// A cap c turns v into c * tanh(v / c); 0 is none. GateCap applies to SiLU's linear factor, and not to its sigmoid.
	GateCap, UpCap float32

	// These are optional, BF16 or FP32 with any strides, and have a row for each expert. NormWeight may be one vector for all.
	GateUpBias, DownBias, NormWeight tensor.View
	Norm                             cpu.NormForm
}

// hasOwnActivation says that SwiGLU's kernels and epilogues cannot compute the activation.
func (f *Form) hasOwnActivation() bool {
	return f != nil && (f.Function != SiLU || f.Ungated || f.Alternates || f.GateCap != 0 || f.UpCap != 0 || f.GateUpBias.Present())
}

// hasOutputStep says that the second GEMM's results are not yet the experts'.
func (f *Form) hasOutputStep() bool {
	return f != nil && (f.DownBias.Present() || f.NormWeight.Present())
}

func (f *Form) isTransposed() bool { return f != nil && f.Transposed }

// inputsPerActivation is the number of rows of GateUp for each column of Down.
func (f *Form) inputsPerActivation() int {
	if f != nil && f.Ungated {
		return 1
	}
	return 2
}

// orPlain has fields that can be read.
func (f *Form) orPlain() *Form {
	if f == nil {
		return &plainForm
	}
	return f
}

var plainForm Form

func (f *Form) activationForm(swiglu gemm.Swiglu) cpu.ActivationForm {
	limits := swiglu.Form()
	return cpu.ActivationForm{
		Function: int32(f.Function), GateLimit: limits.GateLimit, UpLimit: limits.UpLimit, Alpha: limits.Alpha, Beta: swiglu.Beta,
		GateCap: f.GateCap, UpCap: f.UpCap, IsGated: !f.Ungated, Alternates: f.Alternates,
	}
}

// checkActivation takes the number of experts, and of activations in a row.
func (f *Form) checkActivation(c *tensor.Check, swiglu gemm.Swiglu, experts, width int) {
	c.Range("the number of the activation's function", int(f.Function), int(SiLU), int(ReLU2))
	hasAlpha := swiglu.Form().Alpha != 1
	switch {
	case !isFiniteSize(f.GateCap) || !isFiniteSize(f.UpCap):
		c.Failf("gate_softcap is %v and up_softcap is %v, but neither may be negative or infinite", f.GateCap, f.UpCap)
	case f.Function != SiLU && (hasAlpha || f.GateCap != 0 || swiglu.LimitsSilu):
		c.Failf("the activation has alpha, gate_softcap or clamp_after_activation, but then its function must be SiLU")
	case swiglu.LimitsSilu && (hasAlpha || f.GateCap != 0):
		c.Failf("the activation has clamp_after_activation, but then it must have no alpha or gate_softcap")
	case f.Ungated && (f.Alternates || f.UpCap != 0 || swiglu.Beta != 0):
		c.Failf("the activation is interleaved or has beta or up_softcap, but then it must be gated")
	}
	checkVectors(c, &f.GateUpBias, experts, f.inputsPerActivation()*width)
}

// checkOutput takes the number of experts, and the hidden size.
func (f *Form) checkOutput(c *tensor.Check, experts, width int) {
	checkVectors(c, &f.DownBias, experts, width)
	if f.NormWeight.Dims == 1 {
		checkVectors(c, &f.NormWeight, width)
	} else {
		checkVectors(c, &f.NormWeight, experts, width)
	}
	if !isFiniteSize(f.Norm.Epsilon) {
		c.Failf("norm_eps is %v, but must be finite and not negative", f.Norm.Epsilon)
	}
}

func isFiniteSize(value float32) bool { return value >= 0 && value <= math.MaxFloat32 }

func checkVectors(c *tensor.Check, v *tensor.View, shape ...int) {
	if !v.Present() {
		return
	}
	if v.DType != tensor.BFloat16 && v.DType != tensor.Float32 {
		c.Failf("%s has dtype %v, but must have dtype bfloat16 or float32", v.Name, v.DType)
	}
	c.Shape(v, v.DType, shape...)
}

// vectorOf is an expert's, on the CPU.
func vectorOf(v *tensor.View, expert int) cpu.Vector {
	if !v.Present() {
		return cpu.Vector{}
	}
	return cpu.Vector{Values: v.At(0, expert, 0), Stride: v.Stride(-1), IsFloat: v.DType == tensor.Float32}
}

// expertOf finds that of a packed row on the CPU. A row of padding gets the next expert.
func expertOf(ends *tensor.View, row int) int {
	expert, _ := slices.BinarySearch(tensor.Elements[int32](ends), int32(row+1))
	return expert
}

// rowsInUse is on the CPU too.
func rowsInUse(ends *tensor.View, capacity int) int {
	return min(int(tensor.Elements[int32](ends)[ends.Count()-1]), capacity)
}
