package api

import (
	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// An ElasticBuffer makes calls through slots, with packed rows.

// FastDescribeHandle takes the sizes of a dispatch through slots. It returns the rows of the two packed layouts, and the
// word of the handle's record at which each of the arrays that users can read starts.
func FastDescribeHandle(address int64) int64 {
	type arguments struct {
		Ranks  int
		Padded bool
		ep.Sizes
	}
	type description struct{ Arrivals, ExpandedRows, ExpertIDs, Runs, SourceTokens, Counts, Ends, SourceEnds, Routes int }
	return frame.Serve(address, func(a *arguments) (description, error) {
		c := &ep.Call{Handle: ep.Handle{Sizes: a.Sizes}}
		if a.Padded {
			c.Layout = ep.PaddedByExpert
		}
		at, h := ep.DescribeHandle(c, a.Ranks), &c.Handle
		return description{h.Arrivals, h.ExpandedRows, at.ExpertIDs, at.Runs, at.SourceTokens, at.Counts, at.Ends, at.SourceEnds, at.Routes}, nil
	})
}

// elasticArguments are what a dispatch and a combine both have.
type elasticArguments struct {
	onCall
	ep.Sizes
	Record           tensor.View `name:"the handle's record" optional:"true"`
	Routes           tensor.View `name:"the handle's sources" optional:"true"`
	X                tensor.View
	TopkWeights      tensor.View `optional:"true"`
	DoExpand, Hybrid bool
	NumSms           int
	Stream           frame.CurrentStream
}

func (a *elasticArguments) newCall(b *buffer, operation ep.Operation) *ep.Call {
	c := b.newCall(operation, ep.Slots, a.Stream)
	c.Handle.Record, c.Handle.Routes, c.In.Values, c.In.TopKWeights = a.Record, a.Routes, a.X, a.TopkWeights
	c.Handle.Sizes, c.Hybrid, c.SMs = a.Sizes, a.Hybrid, a.NumSms
	if a.DoExpand {
		c.Layout = ep.PackedByExpert
	}
	return c
}

// StartElasticDispatch begins the call. With a record it repeats that routing.
func StartElasticDispatch(address int64) int64 {
	type arguments struct {
		elasticArguments
		Scales                                                 tensor.View `name:"x[1]" optional:"true"`
		TopkIdx                                                tensor.View `optional:"true"`
		CumulativeCounts                                       tensor.View `name:"cumulative_local_expert_recv_stats" optional:"true"`
		WaitsForCounts, DoZeroPadding, UseTmaAlignedColMajorSf bool
		Outputs                                                []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		c := a.newCall(b, ep.Dispatch)
		c.In.Scales, c.In.TopKIdx, c.CumulativeCounts, c.Repeats = a.Scales, a.TopkIdx, a.CumulativeCounts, a.Record.Present()
		c.WaitsForCounts, c.ZeroesGaps, c.ColumnMajorScales = a.WaitsForCounts, a.DoZeroPadding, a.UseTmaAlignedColMajorSf
		return b.planAndStart(&a.onCall, a.Outputs)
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
		return b.planAndStart(&a.onCall, a.Outputs)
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
