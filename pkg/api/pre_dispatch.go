package api

import (
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// PreDispatch casts tokens into a buffer for Mega MoE, and copies their choices of experts.
func PreDispatch(address int64) int64 {
	type arguments struct {
		X, TopkIdx, TopkWeights    tensor.View
		BufX                       tensor.View
		BufScales                  tensor.View `name:"buf_x_sf"`
		BufTopkIdx, BufTopkWeights tensor.View
		NumTokens, GroupSize       int
		HasExponents               bool
		RoutedScalingFactor        float64
		ExpertScales               tensor.View `optional:"true"`
		moe.Options
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		fill := moe.PreDispatch{
			X: a.X, IDs: a.TopkIdx, Weights: a.TopkWeights, Out: moe.Rows{Values: a.BufX, Scales: a.BufScales},
			OutIDs: a.BufTopkIdx, OutWeights: a.BufTopkWeights, Tokens: a.NumTokens, GroupSize: a.GroupSize,
			HasExponents: a.HasExponents, Factor: float32(a.RoutedScalingFactor), ExpertScales: a.ExpertScales,
		}
		return done(fill.Run(&a.Options))
	})
}
