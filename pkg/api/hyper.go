package api

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/hyper"
	"moego/pkg/tensor"
)

type prenormArguments struct {
	A, B, D, SqrSum  tensor.View
	NumSplits        frame.Optional[int]
	NumSMs           int
	PDL, CompileOnly bool
	Stream           frame.CurrentStream
}

func (a *prenormArguments) problem() hyper.Problem {
	return hyper.Problem{A: a.A, B: a.B, D: a.D, Squares: a.SqrSum, IsSplit: a.NumSplits.Present, Splits: a.NumSplits.Value}
}

func (a *prenormArguments) options() hyper.Options {
	return hyper.Options{SMs: a.NumSMs, Dependent: a.PDL, CompileOnly: a.CompileOnly, Stream: cuda.Stream(a.Stream)}
}

// FastPrenormGemm queues the hyper-connection's GEMM if that takes no time, and says whether it did.
func FastPrenormGemm(address int64) int64 {
	return frame.Serve(address, func(a *prenormArguments) (bool, error) {
		problem, options := a.problem(), a.options()
		return problem.TryRun(&options)
	})
}

// PrenormGemm runs the hyper-connection's GEMM. The tile, in JSON, overrides the planner.
func PrenormGemm(address int64) int64 {
	type arguments struct {
		prenormArguments
		Tile frame.Optional[string]
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		problem, options := a.problem(), a.options()
		if err := fromOptionalJSON(a.Tile, &options.Tile); err != nil {
			return frame.None{}, err
		}
		return frame.None{}, problem.Run(&options)
	})
}
