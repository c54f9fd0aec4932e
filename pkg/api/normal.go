package api

import (
	"cmp"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// Normal mode is calls through the rings.

// CountDestinations works out where this rank's tokens go. Without the outputs that it needs, it only describes them.
func CountDestinations(address int64) int64 {
	type arguments struct {
		onStream
		TopkIdx    tensor.View
		NumExperts int
		Outputs    []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) ([]*tensor.View, error) {
		destinations := ep.Destinations{TopKIdx: a.TopkIdx, Experts: a.NumExperts}
		outputs, err := b.PlanDestinations(&destinations)
		if err != nil || !provide(outputs, a.Outputs) {
			return outputs, err
		}
		return nil, b.CountDestinations(&destinations, a.Stream)
	})
}

type normalTokens struct {
	onCall
	X           tensor.View
	Scales      tensor.View `name:"x[1]" optional:"true"`
	TopkIdx     tensor.View `optional:"true"`
	TopkWeights tensor.View `optional:"true"`
	UseFp8      bool
	NumSms      int
	Stream      frame.CurrentStream
}

func (a *normalTokens) newCall(b *buffer) *ep.Call {
	c := b.newCall(ep.Dispatch, ep.Rings, a.Stream)
	c.In, c.SMs = ep.Rows{Values: a.X, Scales: a.Scales, TopKIdx: a.TopkIdx, TopKWeights: a.TopkWeights}, a.NumSms
	if a.UseFp8 {
		c.Format = ep.FP8
	}
	return c
}

// StartNormalDispatch begins the call. With no room it waits for the counts.
func StartNormalDispatch(address int64) int64 {
	type arguments struct {
		normalTokens
		IsTokenInRank      tensor.View `optional:"true"`
		NumTokensPerExpert tensor.View `optional:"true"`
		Room               int
		Outputs            []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		err := cmp.Or(frame.Require(&a.IsTokenInRank, "is_token_in_rank"), frame.Require(&a.NumTokensPerExpert, "num_tokens_per_expert"))
		if err != nil {
			return 0, err
		}
		c := a.newCall(b)
		c.InRank, c.ExpertCounts, c.Room, c.WaitsForCounts = a.IsTokenInRank, a.NumTokensPerExpert, a.Room, a.Room == 0
		return b.planAndStart(&a.onCall, a.Outputs)
	})
}

// StartNormalRepeat is StartNormalDispatch with a handle.
func StartNormalRepeat(address int64) int64 {
	type arguments struct {
		normalTokens
		ep.Routing
		Outputs []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		c := a.newCall(b)
		c.Handle.Routing, c.Repeats = a.Routing, true
		return b.planAndStart(&a.onCall, a.Outputs)
	})
}

// StartNormalCombine begins the call.
func StartNormalCombine(address int64) int64 {
	type arguments struct {
		onCall
		X           tensor.View
		TopkWeights tensor.View `optional:"true"`
		biasArguments
		NumSms int
		ep.Routing
		Stream  frame.CurrentStream
		Outputs []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		c := b.newCall(ep.Combine, ep.Rings, a.Stream)
		c.Handle.Routing = a.Routing
		c.In.Values, c.In.TopKWeights, c.Biases[0], c.Biases[1], c.SMs = a.X, a.TopkWeights, a.Bias, a.SecondBias, a.NumSms
		return b.planAndStart(&a.onCall, a.Outputs)
	})
}
