package api

import (
	"moego/pkg/ep"
	"moego/pkg/frame"
)

// CheckChoices checks the inputs of CountChoices.
func CheckChoices(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		topKIdx, experts := f.Tensor("topk_idx"), f.Int("num_experts")
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckChoices(&topKIdx, experts)
	})
}

// CountChoices works out where this rank's tokens go.
func CountChoices(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream := readStream(&f)
		choices := ep.Choices{
			TopKIdx: f.Tensor("topk_idx"), Experts: f.Int("num_experts"), RankCounts: f.Tensor("num_tokens_per_rank"),
			ExpertCounts: f.Tensor("num_tokens_per_expert"), InRank: f.Tensor("is_token_in_rank"),
			IslandCounts: f.OptionalTensor("num_tokens_per_rdma_rank"),
		}
		if f.Err() != nil {
			return f.Err()
		}
		return b.CountChoices(&choices, stream)
	})
}

func readRouting(f *frame.Frame) ep.Routing {
	return ep.Routing{
		Ends: f.Tensor("the handle's ends"), Sent: f.Tensor("the handle's counts"), Origin: f.Tensor("the handle's origin"),
		Positions: f.Tensor("the handle's positions"), Relayed: f.OptionalTensor("the handle's relayed positions"),
	}
}

func readScatter(f *frame.Frame) *ep.Scatter {
	s := &ep.Scatter{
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

func readGather(f *frame.Frame) *ep.Gather {
	g := &ep.Gather{Results: ep.Rows{Values: f.Tensor("x"), TopKWeights: f.OptionalTensor("topk_weights")}}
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

// FastCheckScatter checks a normal-mode dispatch's inputs.
func FastCheckScatter(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		s := readScatter(&f)
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckScatter(s)
	})
}

// Route starts a normal-mode dispatch that has no handle.
func Route(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, s := readStream(&f), readScatter(&f)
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

// Scatter moves a normal-mode dispatch's rows.
func Scatter(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, s := readStream(&f), readScatter(&f)
		s.Routing = readRouting(&f)
		s.Received = readReceived(&f)
		s.SourceTokens = f.OptionalTensor("the handle's source tokens")
		return returnStarted(&f, func() (ep.Started, error) { return b.Scatter(s, stream) })
	})
}

// FastCheckGather checks a normal-mode combine's inputs.
func FastCheckGather(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		g, sourceTokens := readGather(&f), f.Tensor("the handle's source tokens")
		if f.Err() != nil {
			return f.Err()
		}
		return b.CheckGather(g, sourceTokens.Size(-1))
	})
}

// Gather is a normal-mode combine.
func Gather(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, g := readStream(&f), readGather(&f)
		g.Sums = readSums(&f)
		return returnStarted(&f, func() (ep.Started, error) { return b.Gather(g, stream) })
	})
}
