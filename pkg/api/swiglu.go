package api

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

type activationArguments struct {
	X      tensor.View
	Clamp  float64
	Pdl    bool
	Stream frame.CurrentStream
}

func (a *activationArguments) options() *moe.Options {
	return &moe.Options{Stream: cuda.Stream(a.Stream), Dependent: a.Pdl}
}

type activationResult struct {
	Out    tensor.View `name:"the result"`
	Scales tensor.View `name:"the scales of the result" optional:"true"`
}

// Activate is SwiGLU.
func Activate(address int64) int64 {
	type arguments struct {
		activationArguments
		activationResult
		RoundScale bool
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		activation := moe.Activation{
			GateUp: moe.Rows{Values: a.X}, Out: moe.Rows{Values: a.Out, Scales: a.Scales}, Limit: float32(a.Clamp), RoundsScales: a.RoundScale,
		}
		return done(activation.Run(a.options()))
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
			Weights: a.TopkWeights, WeightGradients: a.WeightGradients, Limit: float32(a.Clamp),
		}
		return done(backward.Run(a.options()))
	})
}

// ActivateInterleaved is Mega MoE's activation by itself, whose rounding a whole call would hide from a test.
func ActivateInterleaved(address int64) int64 {
	type arguments struct {
		activationArguments
		activationResult
		Weights, Ends tensor.View
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		activation := moe.InterleavedActivation{
			GateUp: moe.Rows{Values: a.X}, Out: moe.Rows{Values: a.Out, Scales: a.Scales}, Weights: a.Weights, Ends: a.Ends, Limit: float32(a.Clamp),
		}
		return done(activation.Run(a.options()))
	})
}
