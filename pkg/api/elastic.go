package api

import (
	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// An ElasticBuffer makes calls through slots, with packed rows.

// handleSizes are those of an ep.Handle.
type handleSizes struct {
	Capacity                           int `name:"num_max_tokens_per_rank"`
	Experts                            int `name:"num_experts"`
	Alignment                          int `name:"expert_alignment"`
	Tokens, Topk                       int
	Counted                            bool
	Arrivals, ExpandedRows, MostTokens int
}

func (a *handleSizes) copyTo(h *ep.Handle) {
	h.Capacity, h.Experts, h.Alignment, h.Tokens, h.TopK = a.Capacity, a.Experts, a.Alignment, a.Tokens, a.Topk
	h.Counted, h.Arrivals, h.ExpandedRows, h.MostTokens = a.Counted, a.Arrivals, a.ExpandedRows, a.MostTokens
}

// FastDescribeHandle takes the sizes of a dispatch through slots. It returns the rows of the two packed layouts, and the
// word of the handle's record at which each of the arrays that users can read starts.
func FastDescribeHandle(address int64) int64 {
	type arguments struct {
		Ranks  int
		Padded bool
		handleSizes
	}
	type description struct{ Arrivals, ExpandedRows, ExpertIDs, Runs, SourceTokens, Counts, Ends, SourceEnds, Routes int }
	return frame.Serve(address, func(a *arguments) (description, error) {
		var h ep.Handle
		a.copyTo(&h)
		at := ep.DescribeHandle(&h, a.Ranks, a.Padded)
		return description{
			h.Arrivals, h.ExpandedRows, at.ExpertIDs.At, at.Runs.At, at.SourceTokens.At, at.Counts.At, at.Ends.At, at.SourceEnds.At, at.Routes.At,
		}, nil
	})
}

// elasticArguments are what a dispatch and a combine both have.
type elasticArguments struct {
	onCall
	handleSizes
	Record      tensor.View `name:"the handle's record" optional:"true"`
	Routes      tensor.View `name:"the handle's sources" optional:"true"`
	X           tensor.View
	TopkWeights tensor.View `optional:"true"`
	DoExpand    bool
	Hybrid      bool
	NumSms      int
	Overlaps    bool // with compute, so that by default it takes only enough SMs to fill the links
	Stream      frame.CurrentStream
}

func (a *elasticArguments) newCall(b *buffer, operation ep.Operation) *ep.Call {
	c := b.newCall(operation, ep.Slots, a.Stream)
	a.copyTo(&c.Handle)
	c.Handle.Record, c.Handle.Routes, c.In.Values, c.In.TopKWeights = a.Record, a.Routes, a.X, a.TopkWeights
	c.Hybrid, c.SMs = a.Hybrid, a.NumSms
	if a.DoExpand {
		c.Layout = ep.PackedByExpert
	}
	return c
}

func (a *elasticArguments) start(b *buffer, guessed []tensor.View) (ep.Need, error) {
	err := b.plan()
	if err == nil && a.NumSms == 0 && a.Overlaps {
		b.call.SMs, err = b.SuggestSMs(b.call.Shape.TopK, true, ep.Speeds{Link: ep.LinkSpeed, Read: ep.SMReadSpeed, Write: ep.SMWriteSpeed})
	}
	if err != nil {
		return 0, err
	}
	return b.startIfProvided(&a.onCall, guessed)
}

// StartElasticDispatch begins the call. With a record it repeats that routing.
func StartElasticDispatch(address int64) int64 {
	type arguments struct {
		elasticArguments
		Scales                                        tensor.View `name:"x[1]" optional:"true"`
		TopkIdx                                       tensor.View `optional:"true"`
		CumulativeCounts                              tensor.View `name:"cumulative_local_expert_recv_stats" optional:"true"`
		WaitsForCounts, ZeroesGaps, ColumnMajorScales bool
		Outputs                                       []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		c := a.newCall(b, ep.Dispatch)
		c.In.Scales, c.In.TopKIdx, c.CumulativeCounts, c.Repeats = a.Scales, a.TopkIdx, a.CumulativeCounts, a.Record.Present()
		c.WaitsForCounts, c.ZeroesGaps, c.ColumnMajorScales = a.WaitsForCounts, a.ZeroesGaps, a.ColumnMajorScales
		return a.start(b, a.Outputs)
	})
}

type biasArguments struct {
	Bias       tensor.View `optional:"true"`
	SecondBias tensor.View `name:"bias[1]" optional:"true"`
}

// StartElasticCombine begins the call.
func StartElasticCombine(address int64) int64 {
	type arguments struct {
		elasticArguments
		biasArguments
		Reduces bool
		Outputs []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		c := a.newCall(b, ep.Combine)
		c.Biases[0], c.Biases[1], c.Reduction = a.Bias, a.SecondBias, ep.Reduction{OnRanks: a.Reduces, OnIslands: a.Hybrid}
		return a.start(b, a.Outputs)
	})
}

// StartBarrier begins one.
func StartBarrier(address int64) int64 {
	type arguments struct {
		onCall
		Stream cuda.Stream
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		b.newCall(ep.Barrier, ep.Slots, frame.CurrentStream(a.Stream))
		return b.planAndStart(&a.onCall, nil)
	})
}

// FastSuggestSMs returns an even number of SMs for a call: all of them, or if compute overlaps, enough to fill the links.
func FastSuggestSMs(address int64) int64 {
	type arguments struct {
		onBuffer
		NumTopk                          int
		Overlaps                         bool
		NvlinkGbs, SmReadGbs, SmWriteGbs float64
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (int, error) {
		return b.SuggestSMs(a.NumTopk, a.Overlaps, ep.Speeds{Link: a.NvlinkGbs, Read: a.SmReadGbs, Write: a.SmWriteGbs})
	})
}
