package api

import (
	"cmp"
	"fmt"
	"math"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// FastCheckMega checks the sizes of a buffer, and returns the most tokens that any call can send.
func FastCheckMega(address int64) int64 {
	return frame.Serve(address, func(a *moe.MegaSizes) (int, error) { return ep.MaxCapacity, a.Check() })
}

type megaArguments struct {
	onBuffer
	Ticket   int
	Captured bool
	moe.MegaSizes
	X                                                tensor.View
	Scales                                           tensor.View `name:"x[1]" optional:"true"`
	TopkIdx, TopkWeights                             tensor.View
	GateUp                                           tensor.View `name:"l1_weights"`
	GateUpScales                                     tensor.View `name:"l1_weights[1]" optional:"true"`
	Down                                             tensor.View `name:"l2_weights"`
	DownScales                                       tensor.View `name:"l2_weights[1]" optional:"true"`
	SharedGateUp                                     tensor.View `name:"shared_l1_weights" optional:"true"`
	SharedGateUpScales                               tensor.View `name:"shared_l1_weights[1]" optional:"true"`
	SharedDown                                       tensor.View `name:"shared_l2_weights" optional:"true"`
	SharedDownScales                                 tensor.View `name:"shared_l2_weights[1]" optional:"true"`
	XBf16                                            tensor.View `name:"x_bf16" optional:"true"`
	InterleavesScales                                bool        // of blocks: see gemm.Interleaving
	ActivationClamp, ActivationAlpha, ActivationBeta float64
	ClampsSilu                                       bool
	Y                                                tensor.View
	Counters                                         tensor.View `name:"cumulative_local_expert_recv_stats" optional:"true"`
	ExpectedTokens                                   int
	moe.Options
}

// Rename knows that quantized weights come in pairs.
func (a *megaArguments) Rename(name string) string {
	if a.FP8 && (name == "l1_weights" || name == "l2_weights") {
		return name + "[0]"
	}
	return name
}

func (a *megaArguments) experts(gateUp, down moe.Weights) moe.Experts {
	swiglu := gemm.Swiglu{
		Limit: float32(a.ActivationClamp), Alpha: float32(a.ActivationAlpha), Beta: float32(a.ActivationBeta), LimitsSilu: a.ClampsSilu,
	}
	e := moe.Experts{GateUp: gateUp, Down: down, Swiglu: swiglu, Interleaving: gemm.InterleavedRows}
	if a.InterleavesScales {
		e.Interleaving = gemm.InterleavedAll
	}
	return e
}

// checkPresence requires the tensors that go with others.
func (a *megaArguments) checkPresence() error {
	var err error
	if a.FP8 {
		err = cmp.Or(frame.Require(&a.GateUpScales, "l1_weights[1]"), frame.Require(&a.DownScales, "l2_weights[1]"))
	}
	if a.SharedGateUp.Present() || a.SharedDown.Present() {
		err = cmp.Or(err, frame.Require(&a.SharedGateUp, "shared_l1_weights"), frame.Require(&a.SharedDown, "shared_l2_weights"))
	}
	if a.SharedGateUpScales.Present() || a.SharedDownScales.Present() {
		err = cmp.Or(err, frame.Require(&a.SharedGateUpScales, "shared_l1_weights[1]"), frame.Require(&a.SharedDownScales, "shared_l2_weights[1]"))
	}
	return err
}

// StartMega begins a call of Mega MoE, which Continue takes to its end.
func StartMega(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *megaArguments) (ep.Need, error) {
		if err := a.checkPresence(); err != nil {
			return 0, err
		}
		if !(float32(a.ActivationAlpha) > 0 && max(a.ActivationAlpha, math.Abs(a.ActivationBeta)) <= math.MaxFloat32) {
			return 0, fmt.Errorf("activation_alpha is %v and activation_beta is %v, but both must be finite, and alpha positive", a.ActivationAlpha, a.ActivationBeta)
		}
		a.GateUp.Name, a.Down.Name = a.Rename(a.GateUp.Name), a.Rename(a.Down.Name)
		mega := &moe.Mega{
			Sizes: a.MegaSizes, Inputs: ep.Rows{Values: a.X, Scales: a.Scales, TopKIdx: a.TopkIdx, TopKWeights: a.TopkWeights},
			Routed: a.experts(moe.Weights{Values: a.GateUp, Scales: a.GateUpScales}, moe.Weights{Values: a.Down, Scales: a.DownScales}),
			Shared: a.experts(
				moe.Weights{Values: stacked(a.SharedGateUp), Scales: stacked(a.SharedGateUpScales)},
				moe.Weights{Values: stacked(a.SharedDown), Scales: stacked(a.SharedDownScales)},
			),
			BF16Tokens: a.XBf16, Sums: a.Y, Counters: a.Counters, LikelyTokens: min(max(a.ExpectedTokens, 0), a.Tokens), Options: a.Options,
		}
		return b.startPass(a.Ticket, moe.GroupSettings{Captured: a.Captured}, mega.RunOn)
	})
}
