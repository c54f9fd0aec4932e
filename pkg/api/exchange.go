package api

import (
	"cmp"
	"errors"

	"moego/pkg/ep"
	"moego/pkg/frame"
)

func readTokens(f *frame.Frame, t *ep.Tokens) (err error) {
	t.X, t.TopKIdx = f.Tensor("x"), f.Tensor("topk_idx")
	t.Capacity, t.Experts = f.Int("num_max_dispatch_tokens_per_rank"), f.Int("num_experts")
	t.CumulativeCounts = f.OptionalTensor("cumulative_local_expert_recv_stats")
	t.WaitTimes = f.OptionalTensor("dispatch_wait_recv_cost_stats")
	flags := ep.Flags{
		UseFP8: f.Bool("use_fp8"), RoundScale: f.Bool("round_scale"), UseUE8M0: f.Bool("use_ue8m0"),
		UseNVFP4: f.Bool("use_nvfp4"), UseUE8M0ForSF: f.Bool("use_ue8m0_for_sf"),
	}
	if flags.UseNVFP4 || !f.SkipNone() {
		t.GlobalScale = f.Tensor("x_global_scale")
	}
	t.Format, err = flags.Format()
	return err
}

// FastPlanDispatch checks a dispatch's inputs, and returns the sizes of its outputs.
func FastPlanDispatch(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		var t ep.Tokens
		if err := readTokens(&f, &t); err != nil || f.Err() != nil {
			return cmp.Or(f.Err(), err)
		}
		s, err := b.PlanDispatch(&t)
		if err == nil {
			f.Return(s.Tokens, s.TopK, s.LocalExperts(), s.ExpertRows(), s.Hidden, s.ScaleWords(t.Format), s.ScalePitch(), s.RecordWords())
		}
		return err
	})
}

// Dispatch starts a dispatch, and returns the fields of ep.Started.
func Dispatch(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, split := readStream(&f), f.Bool("return_recv_hook")
		var t ep.Tokens
		err := readTokens(&f, &t)
		d := ep.Delivery{Rows: f.Tensor("recv_x"), Scales: f.OptionalTensor("the scales of recv_x"), Counts: f.Tensor("recv_count")}
		record := f.Tensor("the handle's record")
		s, planErr := b.PlanDispatch(&t)
		if err := cmp.Or(f.Err(), err, planErr, b.SplitRecord(&record, s, &d)); err != nil {
			return err
		}
		return returnStarted(&f, func() (ep.Started, error) { return b.Dispatch(&t, &d, stream, split) })
	})
}

func readProgress(f *frame.Frame, d *ep.Delivery) (*ep.TileProgress, error) {
	byTile := ep.TileProgress{Signals: f.OptionalTensor("comp_signal"), TileRows: f.Int("block_m"), Finished: f.Int("threshold")}
	p := ep.TileProgress{Signals: f.OptionalTensor("src_signals"), Finished: f.Int("src_signal_expect_value")}
	switch {
	case f.Err() != nil:
		return nil, f.Err()
	case byTile.Signals.Present() == p.Signals.Present():
		return nil, errors.New("overlap is True, but then exactly one of comp_signal and src_signals must be given")
	case byTile.Signals.Present() && byTile.TileRows == 0:
		return nil, errors.New("block_m is 0, but must be positive")
	case byTile.Signals.Present():
		p = byTile
	}
	p.SMs, p.Runs, p.SourceTokens = f.Int("num_sms"), d.Runs, d.SourceTokens
	return &p, nil
}

// Combine starts a combine, and returns the fields of ep.Started.
func Combine(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, split := readStream(&f), f.Bool("return_recv_hook")
		s := ep.Shape{
			Capacity: f.Int("handle[2]"), Hidden: f.Int("handle[3]"), Experts: f.Int("handle[4]"),
			Tokens: f.Int("the handle's tokens"), TopK: f.Int("the handle's top-k"),
		}
		record, d := f.Tensor("the handle's record"), ep.Delivery{}
		if err := cmp.Or(f.Err(), b.SplitRecord(&record, s, &d)); err != nil {
			return err
		}
		r := ep.Results{
			Dispatched: s, Routes: d.Routes,
			X: f.Tensor("x"), TopKIdx: f.Tensor("topk_idx"), TopKWeights: f.Tensor("topk_weights"),
			Out: f.Tensor("out"), WaitTimes: f.OptionalTensor("combine_wait_recv_cost_stats"),
			ZeroCopy: f.OptionalTensor("the last result of get_next_low_latency_combine_buffer"),
		}
		if f.Bool("overlap") {
			var err error
			if r.Progress, err = readProgress(&f, &d); err != nil {
				return err
			}
		}
		return returnStarted(&f, func() (ep.Started, error) { return b.Combine(&r, stream, split) })
	})
}

// Receive tries to complete the call that has only sent, and returns an ep.Progress.
func Receive(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		progress, err := b.Receive()
		f.Return(int(progress))
		return err
	})
}

// MakeWay is Receive on behalf of a later call.
func MakeWay(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		progress, err := b.MakeWay()
		f.Return(int(progress))
		return err
	})
}

// Refuse tells the peers that this rank has rejected a call, and returns the fields of ep.Started.
func Refuse(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, refuse := readStream(&f), b.Refuse
		if f.Bool("whether it was in normal mode") {
			refuse = b.RefuseNormal
		}
		return returnStarted(&f, func() (ep.Started, error) { return refuse(stream) })
	})
}
