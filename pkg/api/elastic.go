package api

import (
	"cmp"
	"encoding/json"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/topology"
)

// The twins of the flags in moego/_runtime/exchange/elastic.py.
const (
	expands = 1 << iota
	zeroesPadding
	repeats
	hybrid
	reduces
	castsFP8
	weighs
	byRank
)

// FindDomain takes a rank and a JSON list of where all the ranks are, and returns the fields of ep.Domain.
func FindDomain(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var sites []topology.Site
		rank, located := f.Int("the rank"), f.Text("the sites")
		if err := cmp.Or(f.Err(), json.Unmarshal([]byte(located), &sites)); err != nil {
			return err
		}
		d := ep.DomainOf(rank, sites)
		f.Return(d.Islands, d.LocalPeers, d.Island, d.Index)
		return nil
	})
}

// PrepareElastic loads the kernels of elastic calls.
func PrepareElastic(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.PrepareElastic() })
}

// FastSuggestSMs returns ep.Buffer.SuggestSMs.
func FastSuggestSMs(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		topK, overlaps := f.Int("num_topk"), f.Bool("prefer_overlap_with_compute")
		sms, err := b.SuggestSMs(topK, overlaps, ep.Speeds{Link: f.Float("nvlink_gbs"), Read: f.Float("sm_read_gbs"), Write: f.Float("sm_write_gbs")})
		f.Return(sms)
		return cmp.Or(f.Err(), err)
	})
}

func readSizes(f *frame.Frame) ep.Handle {
	return ep.Handle{Capacity: f.Int("num_max_tokens_per_rank"), Experts: f.Int("num_experts")}
}

func readHandle(f *frame.Frame, h *ep.Handle) {
	h.ExpertIDs, h.Record, h.Sources = f.Tensor("handle.topk_idx"), f.Tensor("the handle's record"), f.OptionalTensor("the handle's sources")
}

func readElasticDispatch(f *frame.Frame) *ep.ElasticDispatch {
	flags, ids := f.Int("the flags"), "topk_idx"
	if flags&repeats != 0 {
		ids = "handle.topk_idx"
	}
	return &ep.ElasticDispatch{
		Tokens:  ep.Rows{Values: f.Tensor("x"), Scales: f.OptionalTensor("x[1]"), TopKIdx: f.Tensor(ids), TopKWeights: f.OptionalTensor("topk_weights")},
		Expands: flags&expands != 0, ZeroesGaps: flags&zeroesPadding != 0, Repeats: flags&repeats != 0, Hybrid: flags&hybrid != 0,
		CastFP8: flags&castsFP8 != 0, Handle: readSizes(f), Alignment: f.Int("expert_alignment"), SMs: f.Int("num_sms"),
		CumulativeCounts: f.OptionalTensor("cumulative_local_expert_recv_stats"),
	}
}

// FastPlanElastic checks an elastic dispatch's inputs, and returns the fields of ep.ElasticSizes.
func FastPlanElastic(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		d := readElasticDispatch(&f)
		if f.Err() != nil {
			return f.Err()
		}
		sizes, err := b.PlanElastic(d)
		f.Return(sizes.Rows, sizes.ExpandedRows, sizes.RecordWords)
		return err
	})
}

// DispatchElastic starts a phase of an elastic dispatch, and returns the fields of ep.Started.
func DispatchElastic(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, split, d := readStream(&f), f.Bool("whether it only sends"), readElasticDispatch(&f)
		readHandle(&f, &d.Handle)
		d.Phase = ep.Phase(f.Int("the phase"))
		if d.Phase != ep.Counting {
			d.Received = readReceived(&f)
		}
		return returnStarted(&f, func() (ep.Started, error) { return b.DispatchElastic(d, stream, split) })
	})
}

func readElasticCombine(f *frame.Frame) *ep.ElasticCombine {
	flags := f.Int("the flags")
	r := &ep.ElasticCombine{
		Results:  ep.Rows{Values: f.Tensor("x"), TopKWeights: f.OptionalTensor("topk_weights")},
		Expanded: flags&expands != 0, Hybrid: flags&hybrid != 0, Reduces: flags&reduces != 0, Weighs: flags&weighs != 0, ByRank: flags&byRank != 0,
	}
	r.Biases[0], r.Biases[1] = f.OptionalTensor("bias"), f.OptionalTensor("bias[1]")
	r.SMs, r.Handle = f.Int("num_sms"), readSizes(f)
	readHandle(f, &r.Handle)
	return r
}

// FastCheckElasticCombine checks an elastic combine's inputs.
func FastCheckElasticCombine(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		r, rows := readElasticCombine(&f), f.Int("the handle's number of rows")
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckElasticCombine(r, rows)
	})
}

// CombineElastic starts an elastic combine, and returns the fields of ep.Started.
func CombineElastic(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, split, r := readStream(&f), f.Bool("whether it only sends"), readElasticCombine(&f)
		r.Sums = readSums(&f)
		return returnStarted(&f, func() (ep.Started, error) { return b.CombineElastic(r, stream, split) })
	})
}

// Barrier starts one, and returns the fields of ep.Started.
func Barrier(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, number, reportsCounts := readStream(&f), f.Int("the number"), f.Bool("whether the host waits")
		return returnStarted(&f, func() (ep.Started, error) { return b.Barrier(number, reportsCounts, stream) })
	})
}
