package api

import (
	"cmp"

	"moego/pkg/frame"
	"moego/pkg/moe"
)

func readMegaSizes(f *frame.Frame) moe.MegaSizes {
	return moe.MegaSizes{
		Ranks: f.Int("the number of ranks"), Experts: f.Int("num_experts"), Tokens: f.Int("num_max_tokens_per_rank"), TopK: f.Int("num_topk"),
		Hidden: f.Int("hidden"), Intermediate: f.Int("intermediate_hidden"), FP8: f.Bool("whether the rows are FP8"),
	}
}

func readMegaWeights(f *frame.Frame, name string, fp4 bool) moe.Weights {
	if !fp4 {
		return moe.Weights{Values: f.Tensor(name)}
	}
	return moe.Weights{Values: f.Tensor(name + "[0]"), Scales: f.Tensor(name + "[1]")}
}

// FastPlanMega returns moe.MegaSizes.Plan.
func FastPlanMega(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		sizes := readMegaSizes(&f)
		rows, capacity, err := sizes.Plan()
		f.Return(rows, capacity)
		return cmp.Or(f.Err(), err)
	})
}

// FastCheckMega checks a call of Mega MoE.
func FastCheckMega(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		call := moe.MegaCall{Sizes: readMegaSizes(&f), Device: f.Tensor("sym_buffer.x").Device}
		call.GateUp, call.Down = readMegaWeights(&f, "l1_weights", call.Sizes.FP8), readMegaWeights(&f, "l2_weights", call.Sizes.FP8)
		call.Limit, call.Sums = float32(f.Float("activation_clamp")), f.Tensor("y")
		if f.Err() != nil {
			return f.Err()
		}
		return call.Check()
	})
}

// ActivateInterleaved is Mega MoE's activation.
func ActivateInterleaved(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		a := moe.InterleavedActivation{
			GateUp: readWideRows(&f, "the gates and ups"), Out: readRows(&f, "the activations"), Weights: f.Tensor("the rows' weights"),
			Ends: f.Tensor("the ends"), Limit: float32(f.Float("activation_clamp")),
		}
		return runLayerStep(&f, a.Run)
	})
}
