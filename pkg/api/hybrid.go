package api

import (
	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/hybrid"
	"moego/pkg/tensor"
)

// A HybridEPBuffer makes an ElasticBuffer's calls, with these local steps around them. An entry for a step returns the
// descriptions of its outputs if it is given none, and otherwise runs.

type stepArguments struct {
	Stream  frame.CurrentStream
	Outputs []tensor.View
}

func (a *stepArguments) planOrRun(step hybrid.Step) ([]*tensor.View, error) {
	described, err := step.Plan()
	switch {
	case err != nil || len(a.Outputs) == 0:
		return described, err
	case !provide(described, a.Outputs):
		return nil, errOtherMemory
	}
	return nil, step.Run(cuda.Stream(a.Stream))
}

// PrepareHybrid loads the steps' kernels.
func PrepareHybrid(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Device tensor.Device }) (frame.None, error) { return done(hybrid.Prepare(a.Device)) })
}

// HybridFault raises what an earlier step found wrong.
func HybridFault(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Device tensor.Device }) (frame.None, error) { return done(hybrid.Fault(a.Device)) })
}

// FastCheckHybridTokens checks the rows of a dispatch.
func FastCheckHybridTokens(address int64) int64 {
	type arguments struct {
		Device        tensor.Device
		Hidden        tensor.View
		ScalingFactor tensor.View `optional:"true"`
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		return done(hybrid.CheckTokens(a.Device, &a.Hidden, &a.ScalingFactor))
	})
}

// FastCheckHybridResults checks the rows of a combine.
func FastCheckHybridResults(address int64) int64 {
	type arguments struct {
		Device tensor.Device
		Hidden tensor.View
		Probs  tensor.View `optional:"true"`
		Rows   int
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		return done(hybrid.CheckResults(a.Device, &a.Hidden, &a.Probs, a.Rows))
	})
}

// SelectExperts makes the top-k slots of a dispatch.
func SelectExperts(address int64) int64 {
	type arguments struct {
		Device               tensor.Device
		Tokens, NumOfExperts int
		RoutingMap, Probs    tensor.View `optional:"true"`
		TopkIdx, TopkWeights tensor.View `optional:"true"`
		stepArguments
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		return a.planOrRun(&hybrid.Select{Routing: hybrid.Routing{
			Device: a.Device, Tokens: a.Tokens, Experts: a.NumOfExperts, Map: a.RoutingMap, Probs: a.Probs, IDs: a.TopkIdx, Weights: a.TopkWeights,
		}})
	})
}

// ScatterToExperts turns top-k slots into a column for each expert.
func ScatterToExperts(address int64) int64 {
	type arguments struct {
		TopkIdx                   tensor.View
		TopkWeights               tensor.View `optional:"true"`
		NumOfTokens, NumOfExperts int
		MakesMap                  bool
		stepArguments
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		routing := hybrid.Routing{Device: a.TopkIdx.Device, Tokens: a.NumOfTokens, Experts: a.NumOfExperts, IDs: a.TopkIdx, Weights: a.TopkWeights}
		return a.planOrRun(&hybrid.Scatter{Routing: routing, MakesMap: a.MakesMap})
	})
}

type permutationArguments struct {
	Routes        tensor.View `name:"the handle's routes"`
	Hidden        tensor.View
	Probs, Scales tensor.View `optional:"true"`
}

func (a *permutationArguments) rows() ep.Rows {
	return ep.Rows{Values: a.Hidden, Scales: a.Scales, TopKWeights: a.Probs}
}

// PermuteRows groups the tokens that have arrived by expert, in a fixed number of rows.
func PermuteRows(address int64) int64 {
	type arguments struct {
		permutationArguments
		Counts, Ends      tensor.View
		NumPermutedTokens int
		stepArguments
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		permutation := hybrid.Permutation{Routes: a.Routes, ByToken: a.rows()}
		return a.planOrRun(&hybrid.Permute{Permutation: permutation, Counts: a.Counts, Ends: a.Ends, Rows: a.NumPermutedTokens})
	})
}

// UnpermuteRows sums such rows by token.
func UnpermuteRows(address int64) int64 {
	type arguments struct {
		permutationArguments
		stepArguments
	}
	return frame.Serve(address, func(a *arguments) ([]*tensor.View, error) {
		return a.planOrRun(&hybrid.Unpermute{Permutation: hybrid.Permutation{Routes: a.Routes, ByExpert: a.rows()}})
	})
}
