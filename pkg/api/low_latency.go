package api

import (
	"cmp"
	"errors"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// Low-latency mode is calls through slots, with rows that are padded by expert.

// formatFlags are those of low_latency_dispatch. RoundScale and UseUe8m0 count only with UseFp8, and UseUe8m0ForSf
// only with UseNvfp4.
type formatFlags struct {
	UseFp8, RoundScale, UseUe8m0, UseNvfp4, UseUe8m0ForSf bool
}

func (f formatFlags) format() (ep.Format, error) {
	switch {
	case f.UseNvfp4 && f.UseFp8:
		return 0, errors.New("use_nvfp4 is True, but then use_fp8, which defaults to True, must be False")
	case f.UseNvfp4 && f.UseUe8m0ForSf:
		return ep.NVFP4Exponents, nil
	case f.UseNvfp4:
		return ep.NVFP4, nil
	case !f.UseFp8:
		return ep.Plain, nil
	case f.UseUe8m0 && !f.RoundScale:
		return 0, errors.New("use_ue8m0 is True, but then round_scale must be True too")
	case f.UseUe8m0:
		return ep.FP8PackedExponents, nil
	case f.RoundScale:
		return ep.FP8PowersOfTwo, nil
	}
	return ep.FP8, nil
}

type lowLatencyDispatchArguments struct {
	onCall
	X, TopkIdx       tensor.View
	Capacity         int         `name:"num_max_dispatch_tokens_per_rank"`
	Experts          int         `name:"num_experts"`
	CumulativeCounts tensor.View `name:"cumulative_local_expert_recv_stats" optional:"true"`
	WaitTimes        tensor.View `name:"dispatch_wait_recv_cost_stats" optional:"true"`
	formatFlags
	XGlobalScale tensor.View `optional:"true"`
	Stream       frame.CurrentStream
	Outputs      []tensor.View
}

// StartLowLatencyDispatch begins the call.
func StartLowLatencyDispatch(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *lowLatencyDispatchArguments) (ep.Need, error) {
		format, err := a.format()
		if a.UseNvfp4 {
			err = cmp.Or(frame.Require(&a.XGlobalScale, "x_global_scale"), err)
		}
		if err != nil {
			return 0, err
		}
		c := b.newCall(ep.Dispatch, ep.Slots, a.Stream)
		c.Layout, c.Format, c.Handle.Capacity, c.Handle.Experts = ep.PaddedByExpert, format, a.Capacity, a.Experts
		c.In.Values, c.In.TopKIdx, c.GlobalScale = a.X, a.TopkIdx, a.XGlobalScale
		c.CumulativeCounts, c.WaitTimes = a.CumulativeCounts, a.WaitTimes
		return b.planAndStart(&a.onCall, a.Outputs)
	})
}

// overlapArguments are those that count only with overlap. The handle makes PackedRecvCount needless.
type overlapArguments struct {
	Overlap                     bool
	PackedRecvCount, CompSignal tensor.View `optional:"true"`
	BlockM, Threshold, NumSms   int
	SrcSignals                  tensor.View `optional:"true"`
	SrcSignalExpectValue        int
}

func (a *overlapArguments) progress() (ep.TileProgress, error) {
	switch {
	case a.CompSignal.Present() == a.SrcSignals.Present():
		return ep.TileProgress{}, errors.New("overlap is True, but then exactly one of comp_signal and src_signals must be given")
	case a.SrcSignals.Present():
		return ep.TileProgress{Signals: a.SrcSignals, Finished: a.SrcSignalExpectValue, SMs: a.NumSms}, nil
	case a.BlockM == 0:
		return ep.TileProgress{}, errors.New("block_m is 0, but must be positive")
	}
	return ep.TileProgress{Signals: a.CompSignal, TileRows: a.BlockM, Finished: a.Threshold, SMs: a.NumSms}, nil
}

type lowLatencyCombineArguments struct {
	onCall
	Capacity, Hidden, Experts, Tokens, Topk int
	Record                                  tensor.View `name:"the handle's record"`
	X, TopkIdx, TopkWeights                 tensor.View
	Out                                     tensor.View `optional:"true"`
	WaitTimes                               tensor.View `name:"combine_wait_recv_cost_stats" optional:"true"`
	ZeroCopy                                tensor.View `name:"the last result of get_next_low_latency_combine_buffer" optional:"true"`
	overlapArguments
	Stream  frame.CurrentStream
	Outputs []tensor.View
}

// StartLowLatencyCombine begins the call.
func StartLowLatencyCombine(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *lowLatencyCombineArguments) (_ ep.Need, err error) {
		c := b.newCall(ep.Combine, ep.Slots, a.Stream)
		h := &c.Handle
		h.Capacity, h.Hidden, h.Experts, h.Tokens, h.TopK, h.Record = a.Capacity, a.Hidden, a.Experts, a.Tokens, a.Topk, a.Record
		c.Layout, c.In.Values, c.In.TopKIdx, c.In.TopKWeights = ep.PaddedByExpert, a.X, a.TopkIdx, a.TopkWeights
		c.Out.Values, c.WaitTimes = a.Out, a.WaitTimes
		if a.Overlap {
			c.Progress, err = a.progress()
		}
		if err == nil && a.ZeroCopy.Present() { // x is only checked
			_, err = b.Plan(c, nil)
			c.In.Values, c.Out.Values = a.ZeroCopy, a.Out
		}
		if err != nil {
			return 0, err
		}
		return b.planAndStart(&a.onCall, a.Outputs)
	})
}
