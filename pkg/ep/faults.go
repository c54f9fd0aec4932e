package ep

import (
	"fmt"
	"sync/atomic"
	"time"

	"moego/pkg/tensor"
)

// badExpertSignal stands for an id out of range, so that every rank hears of it and fails the same call.
const badExpertSignal = 0xFFFF

// faults is where a call records what only it could see. It is the twin of Faults in link.cuh.
type faults struct {
	timedOut      atomic.Uint64
	refusingRank  atomic.Uint64
	disagreement  atomic.Uint64
	badExpert     atomic.Uint64
	badExpertRank atomic.Uint64
	overflow      atomic.Uint64
	reroutedToken atomic.Uint64

	missingRanks      [MaxRanks]atomic.Uint64
	missingNeighbours [MaxRanks]atomic.Uint64 // from a GPU's rings, which know ranks by their index on the island
}

// compare says whether every rank's signature agrees with ours, and records the first that does not.
func (f *faults) compare(ours signature, ranks int, announced func(rank, field int) int) bool {
	for rank := range ranks {
		if kind(announced(rank, kindField)) == refusalKind {
			f.refusingRank.Store(uint64(rank + 1))
			return false
		}
		for field, value := range ours[:tokensField] {
			if theirs := announced(rank, field); theirs != int(value) {
				f.disagreement.Store(uint64(rank+1)<<48 | uint64(ours[kindField])<<40 | uint64(field)<<32 | uint64(theirs)<<16 | uint64(value))
				return false
			}
		}
	}
	return true
}

// describeMissing names the ranks that a wait gave up on. A transfer that stops halfway does not show which.
func (f *faults) describeMissing() string {
	var missing []int
	for rank := range f.missingRanks {
		if f.missingRanks[rank].Load() != 0 {
			missing = append(missing, rank)
		}
	}
	if missing == nil {
		return "some ranks"
	}
	return "ranks " + tensor.List(missing)
}

// take returns the likeliest root cause of what has been recorded, and forgets the rest. A timeout is never forgotten.
func (f *faults) take(timeout time.Duration) error {
	if f.timedOut.Load()|f.refusingRank.Load()|f.disagreement.Load()|f.badExpert.Load()|f.badExpertRank.Load()|f.overflow.Load()|f.reroutedToken.Load() == 0 {
		return nil
	}
	refusing, overflow, disagreement := f.refusingRank.Swap(0), f.overflow.Swap(0), f.disagreement.Swap(0)
	badExpert, badExpertRank, rerouted := f.badExpert.Swap(0), f.badExpertRank.Swap(0), f.reroutedToken.Swap(0)
	switch {
	case f.timedOut.Load() != 0:
		return fmt.Errorf("%s did not answer within the timeout of %v; this buffer is now out of step with its "+
			"peers, so build a new one", f.describeMissing(), timeout)
	case refusing != 0:
		return fmt.Errorf("rank %d rejected its own arguments, so the call delivered nothing", refusing-1)
	case disagreement != 0:
		rank, kind, field := int(disagreement>>48)-1, kind(uint8(disagreement>>40)), int(uint8(disagreement>>32))
		return fmt.Errorf("rank %d %s where this rank %s, but all ranks must agree; the call delivered nothing", rank,
			describeField(kind, field, int(uint16(disagreement>>16))), describeField(kind, field, int(uint16(disagreement))))
	case badExpert != 0:
		return fmt.Errorf("topk_idx holds %d, but each entry must be -1 or from 0 to num_experts - 1; that slot was "+
			"not sent", int64(badExpert))
	case overflow != 0:
		return fmt.Errorf("%d rows arrived, but num_worst_tokens left room for %d; the rest were dropped, and come back "+
			"from a combine as NaN", overflow>>32, uint32(overflow))
	case badExpertRank != 0:
		return fmt.Errorf("topk_idx on rank %d holds an expert id out of range; that slot was not sent", badExpertRank-1)
	}
	return fmt.Errorf("topk_idx[%d] of low_latency_combine names an expert that the dispatch did not send that slot "+
		"to, but must be as it was dispatched; that token's result is NaN", rerouted-1)
}
