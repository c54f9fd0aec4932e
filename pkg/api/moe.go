package api

import (
	"moego/pkg/frame"
	"moego/pkg/moe"
)

func readRows(f *frame.Frame, name string) moe.Rows {
	return moe.Rows{Values: f.Tensor(name), Scales: f.OptionalTensor("the scales of " + name)}
}

func readWideRows(f *frame.Frame, name string) moe.Rows { return moe.Rows{Values: f.Tensor(name)} }

// runLayerStep reads the last argument, which says whether launches may overlap.
func runLayerStep(f *frame.Frame, run func(moe.Options) error) error {
	options := moe.Options{Stream: f.Stream(), Dependent: f.Bool("pdl")}
	if f.Err() != nil {
		return f.Err()
	}
	return run(options)
}

func readExperts(f *frame.Frame) moe.Experts {
	return moe.Experts{
		GateUp: moe.Weights{Values: f.Tensor("gate_up"), Scales: f.OptionalTensor("gate_up[1]")},
		Down:   moe.Weights{Values: f.Tensor("down"), Scales: f.OptionalTensor("down[1]")},
		Limit:  float32(f.Float("clamp")),
	}
}

// FastCheckLayer checks a call of a layer.
func FastCheckLayer(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		call := moe.Call{Experts: readExperts(&f), Tokens: f.Tensor("x"), TopKIdx: f.Tensor("topk_idx"), TopKWeights: f.Tensor("topk_weights")}
		if f.Err() != nil {
			return f.Err()
		}
		return call.Check()
	})
}

func readPackedTokens(f *frame.Frame) *moe.Packing {
	return &moe.Packing{
		Tokens: readRows(f, "x"), TopKIdx: f.Tensor("topk_idx"), Experts: f.Int("the number of experts"), Alignment: f.Int("the alignment"),
		Slots: f.Int("the slots that have an expert"),
	}
}

// FastPlanPacking checks the inputs of PackRows, and returns the rows that it needs room for.
func FastPlanPacking(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		p := readPackedTokens(&f)
		if f.Err() != nil {
			return f.Err()
		}
		capacity, err := p.Capacity()
		f.Return(capacity)
		return err
	})
}

// PackRows packs tokens by expert.
func PackRows(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		p := readPackedTokens(&f)
		p.ZeroesGaps, p.Rows = f.Bool("whether gaps become zeros"), readRows(&f, "the rows")
		p.Positions, p.Ends, p.Scratch = f.Tensor("the positions"), f.Tensor("the ends"), f.Tensor("the scratch")
		p.Arrived = f.OptionalTensor("the tokens that have arrived")
		return runLayerStep(&f, p.Run)
	})
}

// SumRows sums packed rows back to their tokens.
func SumRows(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		s := moe.Sum{
			Rows: readWideRows(&f, "the rows"), Positions: f.Tensor("the positions"), Weights: f.OptionalTensor("topk_weights"),
			Sums: readWideRows(&f, "the sums"), Arrived: f.OptionalTensor("the tokens that have arrived"),
		}
		return runLayerStep(&f, s.Run)
	})
}

// Activate is SwiGLU.
func Activate(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		a := moe.Activation{
			GateUp: readWideRows(&f, "x"), Out: readRows(&f, "the result"), Limit: float32(f.Float("clamp")), RoundsScales: f.Bool("round_scale"),
		}
		return runLayerStep(&f, a.Run)
	})
}

// ActivateBackward is the backward pass of SwiGLU and of the slots' weights.
func ActivateBackward(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		a := moe.ActivationBackward{
			GateUp: readWideRows(&f, "the gates and ups"), Gradients: readWideRows(&f, "the gradients"), Positions: f.Tensor("the positions"),
			Weights: f.Tensor("topk_weights"), WeightGradients: f.Tensor("their gradients"), Limit: float32(f.Float("clamp")),
		}
		return runLayerStep(&f, a.Run)
	})
}
