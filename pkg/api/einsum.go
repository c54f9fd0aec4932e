package api

import (
	"moego/pkg/einsum"
	"moego/pkg/frame"
	"moego/pkg/gemm"
)

// readEinsum reads a dense GEMM's arguments, and then false and an expression, or true and the splits of a head.
func readEinsum(f *frame.Frame, options *gemm.Options) (einsum.Call, error) {
	var p gemm.Problem
	if err := readGemm(f, &p, options); err != nil {
		return nil, err
	}
	arguments := einsum.Arguments{A: p.A, B: p.B, Recipe: p.Recipe, C: p.C, D: p.D}
	if hasGaps := f.Bool("whether heads have gaps"); !hasGaps {
		call := &einsum.Einsum{Arguments: arguments, Expression: f.Text("expr")}
		return call, f.Err()
	}
	const split = "an entry of head_splits"
	call := &einsum.SkipHeadMid{Arguments: arguments, Left: f.Int(split), Gap: f.Int(split), Right: f.Int(split)}
	return call, f.Err()
}

// FastEinsum queues an einsum if that takes no time. If not, it returns the bytes of workspace to offer Einsum.
func FastEinsum(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var options gemm.Options
		call, err := readEinsum(&f, &options)
		if err != nil {
			return err
		}
		done, workspaceBytes, err := einsum.TryRun(call, &options)
		if !done {
			f.Return(workspaceBytes)
		}
		return err
	})
}

// Einsum takes a workspace after FastEinsum's arguments. If that is too small, it returns the bytes to offer next.
func Einsum(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var options gemm.Options
		call, err := readEinsum(&f, &options)
		if err != nil {
			return err
		}
		options.Workspace = f.OptionalTensor("the workspace")
		done, workspaceBytes, err := einsum.Run(call, options)
		if !done {
			f.Return(workspaceBytes)
		}
		return err
	})
}
