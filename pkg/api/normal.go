package api

import (
	"moego/pkg/ep"
	"moego/pkg/frame"
)

// CheckTopKIdx checks the inputs of CountDestinations.
func CheckTopKIdx(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		topKIdx, experts := f.Tensor("topk_idx"), f.Int("num_experts")
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckTopKIdx(&topKIdx, experts)
	})
}

// CountDestinations works out where this rank's tokens go.
func CountDestinations(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream := readStream(&f)
		destinations := ep.Destinations{
			TopKIdx: f.Tensor("topk_idx"), Experts: f.Int("num_experts"), RankCounts: f.Tensor("num_tokens_per_rank"),
			ExpertCounts: f.Tensor("num_tokens_per_expert"), InRank: f.Tensor("is_token_in_rank"),
			IslandCounts: f.OptionalTensor("num_tokens_per_rdma_rank"),
		}
		if f.Err() != nil {
			return f.Err()
		}
		return b.CountDestinations(&destinations, stream)
	})
}

func readRouting(f *frame.Frame) ep.Routing {
	return ep.Routing{
		Ends: f.Tensor("the handle's ends"), Sent: f.Tensor("the handle's counts"), DispatchID: f.Tensor("the handle's dispatch id"),
		Positions: f.Tensor("the handle's positions"), Forwarded: f.OptionalTensor("the handle's forwarded positions"),
	}
}

func readNormalDispatch(f *frame.Frame) *ep.NormalDispatch {
	s := &ep.NormalDispatch{
		Tokens: ep.Rows{
			Values: f.Tensor("x"), Scales: f.OptionalTensor("x[1]"),
			TopKIdx: f.OptionalTensor("topk_idx"), TopKWeights: f.OptionalTensor("topk_weights"),
		},
		CastFP8: f.Bool("use_fp8"), SMs: f.Int("num_sms"),
	}
	if !f.Bool("whether there is a handle") {
		s.InRank, s.ExpertCounts = f.Tensor("is_token_in_rank"), f.Tensor("num_tokens_per_expert")
	}
	return s
}

func readNormalCombine(f *frame.Frame) *ep.NormalCombine {
	g := &ep.NormalCombine{Results: ep.Rows{Values: f.Tensor("x"), TopKWeights: f.OptionalTensor("topk_weights")}}
	g.Biases[0], g.Biases[1] = f.OptionalTensor("bias"), f.OptionalTensor("bias[1]")
	g.SMs, g.Routing = f.Int("num_sms"), readRouting(f)
	return g
}

func readReceived(f *frame.Frame) ep.Rows {
	return ep.Rows{
		Values: f.Tensor("recv_x"), Scales: f.OptionalTensor("recv_x[1]"),
		TopKIdx: f.OptionalTensor("recv_topk_idx"), TopKWeights: f.OptionalTensor("recv_topk_weights"),
	}
}

func readSums(f *frame.Frame) ep.Rows {
	return ep.Rows{Values: f.Tensor("combined_x"), TopKWeights: f.OptionalTensor("combined_topk_weights")}
}

// returnStarted makes the call unless an argument could not be read, and returns the fields of ep.Started.
func returnStarted(f *frame.Frame, call func() (ep.Started, error)) error {
	if f.Err() != nil {
		return f.Err()
	}
	started, err := call()
	f.ReturnBool(started.Received)
	f.ReturnBool(started.Faulted)
	return err
}

// FastCheckNormalDispatch checks a normal-mode dispatch's inputs.
func FastCheckNormalDispatch(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		s := readNormalDispatch(&f)
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckNormalDispatch(s)
	})
}

// Route starts a normal-mode dispatch that has no handle.
func Route(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, s := readStream(&f), readNormalDispatch(&f)
		s.Routing = readRouting(&f)
		s.Sent = s.Routing.Sent
		return returnStarted(&f, func() (ep.Started, error) { return b.Route(s, stream) })
	})
}

// RoutedTotals returns ep.Buffer.Totals in JSON.
func RoutedTotals(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		totals, err := b.Totals()
		if err != nil {
			return err
		}
		return returnJSON(&f, totals)
	})
}

// NormalDispatch moves a normal-mode dispatch's rows.
func NormalDispatch(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, s := readStream(&f), readNormalDispatch(&f)
		s.Routing = readRouting(&f)
		s.Received = readReceived(&f)
		s.SourceTokens = f.OptionalTensor("the handle's source tokens")
		return returnStarted(&f, func() (ep.Started, error) { return b.NormalDispatch(s, stream) })
	})
}

// FastCheckNormalCombine checks a normal-mode combine's inputs.
func FastCheckNormalCombine(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		g, sourceTokens := readNormalCombine(&f), f.Tensor("the handle's source tokens")
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckNormalCombine(g, sourceTokens.Size(-1))
	})
}

// NormalCombine starts a normal-mode combine.
func NormalCombine(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, g := readStream(&f), readNormalCombine(&f)
		g.Sums = readSums(&f)
		return returnStarted(&f, func() (ep.Started, error) { return b.NormalCombine(g, stream) })
	})
}
