package api

import (
	"moego/pkg/einsum"
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

type einsumArguments struct {
	operandArguments
	gemmSettings
	Expr             string
	SkipsHeadMid     bool // in place of the expression
	Left, Mid, Right int  `name:"an entry of head_splits"`
}

// call also fills zero options.
func (a *einsumArguments) call(options *gemm.Options) (einsum.Call, error) {
	var p gemm.Problem
	if err := a.setOperands(&p); err != nil {
		return nil, err
	}
	a.setOptions(options)
	arguments := einsum.Arguments{A: p.A, B: p.B, Recipe: p.Recipe, C: p.C, D: p.D}
	if a.SkipsHeadMid {
		return &einsum.SkipHeadMid{Arguments: arguments, Left: a.Left, Gap: a.Mid, Right: a.Right}, nil
	}
	return &einsum.Einsum{Arguments: arguments, Expression: a.Expr}, nil
}

// FastEinsum queues an einsum if that takes no time. If not, it returns the bytes of workspace to offer Einsum.
func FastEinsum(address int64) int64 {
	return frame.Serve(address, func(a *einsumArguments) (frame.Optional[int], error) {
		var options gemm.Options
		call, err := a.call(&options)
		if err != nil {
			return frame.Optional[int]{}, err
		}
		return workspaceUnless(einsum.TryRun(call, &options))
	})
}

// Einsum runs an einsum. If the workspace is too small, it returns the bytes to offer next.
func Einsum(address int64) int64 {
	type arguments struct {
		einsumArguments
		Workspace tensor.View `name:"the workspace" optional:"true"`
	}
	return frame.Serve(address, func(a *arguments) (frame.Optional[int], error) {
		options := gemm.Options{Workspace: a.Workspace}
		call, err := a.call(&options)
		if err != nil {
			return frame.Optional[int]{}, err
		}
		return workspaceUnless(einsum.Run(call, options))
	})
}
