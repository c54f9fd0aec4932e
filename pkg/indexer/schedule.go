package indexer

import (
	"moego/pkg/tensor"
)

// noWork is the request of every position if no row sees a key. See kNoWork in kernels/indexer/rows.cuh.
const noWork = maxRows

// Schedule cuts the keys of some requests into shares of even cost. Row i of Positions is the request, and the span of
// its keys, at which share i starts. The logits are right with any positions, which only decide the balance.
type Schedule struct {
	Lengths, Indices tensor.View
	PageKeys, Shares int
	Positions        tensor.View
}

func (s *Schedule) tokens() int {
	if s.Lengths.Dims == 1 {
		return 1
	}
	return s.Lengths.Size(-1)
}

func (s *Schedule) check() tensor.Check {
	c := tensor.CheckOn(s.Lengths.Device, s.Lengths.Name)
	c.Range("the number of dimensions of context_lens", s.Lengths.Dims, 1, 2)
	c.Kind(&s.Lengths, tensor.Int32, s.Lengths.Dims)
	c.Range("the number of requests in context_lens", s.Lengths.Shape[0], 0, maxRows)
	c.Range("the size of context_lens", s.Lengths.Count(), 0, maxRows)
	checkIndices(&c, &s.Indices, s.Lengths.Shape[0])
	checkPageKeys(&c, "block_kv", s.PageKeys)
	c.Range("num_sms", s.Shares, 1, maxShares)
	return c
}

// Check looks at all but Positions.
func (s *Schedule) Check() error { return s.check().Err }

// Write fills Positions.
func (s *Schedule) Write(options Options) error {
	c := s.check()
	c.Dense(&s.Positions, tensor.Int32, s.Shares+1, 2)
	if c.Err != nil {
		return c.Err
	}
	r := rowsOfLengths(&s.Lengths, s.tokens(), maxKeys, maxKeys)
	return writeSchedule(&r, &s.Positions, options)
}

func sharesOf(positions *tensor.View) int { return positions.Count()/2 - 1 }

func writeSchedule(r *rows, positions *tensor.View, options Options) error {
	if positions.Device != tensor.CPU {
		return scheduleOnGPU(r, positions, options)
	}
	scheduleOnCPU(r, tensor.Elements[[2]int32](positions))
	return nil
}

// scheduleOnCPU is the twin of write_schedule in kernels/indexer/prepare.cu.
func scheduleOnCPU(r *rows, positions [][2]int32) {
	costs, total := make([]int, r.requests), 0
	for request := range costs {
		costs[request] = requestCost + r.hull(request, 0, r.tokensOf(request)).spans()
		total += costs[request]
	}
	if total > 0 && total == requestCost*len(costs) {
		for share := range positions {
			positions[share] = [2]int32{noWork, 0}
		}
		return
	}
	request, before, shares := 0, 0, len(positions)-1
	for share := range positions {
		start := total/shares*share + total%shares*share/shares
		for ; request < len(costs) && before+costs[request] <= start; request++ {
			before += costs[request]
		}
		positions[share] = [2]int32{int32(request), int32(max(start-before-requestCost, 0))}
	}
}
