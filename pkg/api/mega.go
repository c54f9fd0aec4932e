package api

import (
	"cmp"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// FastPlanMega checks the sizes of a buffer. It returns the rows of its inputs, and how many of them a call can send.
func FastPlanMega(address int64) int64 {
	type plan struct{ Rows, Capacity int }
	return frame.Serve(address, func(a *moe.MegaSizes) (p plan, err error) {
		p.Rows, p.Capacity, err = a.Plan()
		return p, err
	})
}

type megaArguments struct {
	onBuffer
	Ticket   int
	Captured bool
	moe.MegaSizes
	X                    tensor.View
	Scales               tensor.View `name:"x[1]" optional:"true"`
	TopkIdx, TopkWeights tensor.View
	GateUp               tensor.View `name:"l1_weights"`
	GateUpScales         tensor.View `name:"l1_weights[1]" optional:"true"`
	Down                 tensor.View `name:"l2_weights"`
	DownScales           tensor.View `name:"l2_weights[1]" optional:"true"`
	ActivationClamp      float64
	Y                    tensor.View
	Counters             tensor.View `name:"cumulative_local_expert_recv_stats" optional:"true"`
	moe.Options
}

// Rename knows that FP4 weights come in pairs.
func (a *megaArguments) Rename(name string) string {
	if a.FP8 && (name == "l1_weights" || name == "l2_weights") {
		return name + "[0]"
	}
	return name
}

// StartMega begins a call of Mega MoE, which Continue takes to its end.
func StartMega(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *megaArguments) (ep.Need, error) {
		if a.FP8 {
			if err := cmp.Or(frame.Require(&a.GateUpScales, "l1_weights[1]"), frame.Require(&a.DownScales, "l2_weights[1]")); err != nil {
				return 0, err
			}
		}
		a.GateUp.Name, a.Down.Name = a.Rename(a.GateUp.Name), a.Rename(a.Down.Name)
		mega := &moe.Mega{
			Sizes: a.MegaSizes, Inputs: ep.Rows{Values: a.X, Scales: a.Scales, TopKIdx: a.TopkIdx, TopKWeights: a.TopkWeights},
			GateUp: moe.Weights{Values: a.GateUp, Scales: a.GateUpScales}, Down: moe.Weights{Values: a.Down, Scales: a.DownScales},
			Limit: float32(a.ActivationClamp), Sums: a.Y, Counters: a.Counters, Options: a.Options,
		}
		return b.startPass(a.Ticket, moe.GroupSettings{Captured: a.Captured}, mega.RunOn)
	})
}
