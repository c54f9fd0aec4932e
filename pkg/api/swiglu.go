package api

import (
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

type activationArguments struct {
	X     tensor.View
	Clamp float64
	moe.Options
}

// Activate is SwiGLU. With weights and ends it is Mega MoE's activation, whose rounding a whole call would hide from a test.
func Activate(address int64) int64 {
	type arguments struct {
		activationArguments
		Out           tensor.View `name:"the result"`
		Scales        tensor.View `name:"the scales of the result" optional:"true"`
		RoundScale    bool
		Weights, Ends tensor.View `optional:"true"`
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		activation := moe.Activation{
			GateUp: moe.Rows{Values: a.X}, Out: moe.Rows{Values: a.Out, Scales: a.Scales}, Swiglu: gemm.Swiglu{Limit: float32(a.Clamp)},
			RoundsScales: a.RoundScale, Weights: a.Weights, Ends: a.Ends,
		}
		return done(activation.Run(&a.Options))
	})
}

// ActivateBackward is the backward pass of SwiGLU and of the slots' weights. It rewrites x and the gradients.
func ActivateBackward(address int64) int64 {
	type arguments struct {
		activationArguments
		Gradients, Positions, TopkWeights, WeightGradients tensor.View
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		backward := moe.ActivationBackward{
			GateUp: moe.Rows{Values: a.X}, Gradients: moe.Rows{Values: a.Gradients}, Positions: a.Positions,
			Weights: a.TopkWeights, WeightGradients: a.WeightGradients, Swiglu: gemm.Swiglu{Limit: float32(a.Clamp)},
		}
		return done(backward.Run(&a.Options))
	})
}
