package protocol

import (
	"errors"
	"fmt"
	"sync/atomic"
)

const invalidHandle = "the handle of a dispatch that failed, that came before a reset, or that left out ranks which have been unmasked since"

// Faults is where a call records what only it could see. For a GPU it lies in mapped host memory.
type Faults struct {
	TimedOut       atomic.Uint64
	RefusingRank   atomic.Uint64 // plus one
	Disagreement   atomic.Uint64 // 16 bits each: rank + 1, our kind << 8 | field, its value, our value
	BadExpert      atomic.Uint64 // the id itself, never 0
	BadExpertRank  atomic.Uint64 // plus one
	Overflow       atomic.Uint64 // rows received << 32 | rows that there was room for
	ReroutedToken  atomic.Uint64 // plus one
	InvalidHandle  atomic.Uint64
	Unfinished     atomic.Uint64 // local expert + 1 << 32 | the signal that a combine gave up on
	PackedOverflow atomic.Uint64 // like overflow, for the rows of a dispatch of packed rows

	LastGeneration atomic.Uint64 // no fault, but here it outlasts a reset

	WaitStatuses [MaxRanks]atomic.Uint64 // on the ranks that waits gave up on
	Absences     [MaxRanks]atomic.Uint64 // each a peer.Absence, written by the host
}

// Compare says whether every rank's signature agrees with ours, and records the first that does not.
func (f *Faults) Compare(ours Signature, ranks int, posted func(rank, field int) int) bool {
	for rank := range ranks {
		if Kind(posted(rank, kindField)) == RefusalKind {
			f.RefusingRank.Store(uint64(rank + 1))
			return false
		}
		for field, value := range ours[:TokensField] {
			if theirs := posted(rank, field); theirs != int(value) {
				f.Disagreement.Store(uint64(rank+1)<<48 | uint64(ours[kindField])<<40 | uint64(field)<<32 | uint64(theirs)<<16 | uint64(value))
				return false
			}
		}
	}
	for rank := 0; rank < ranks && Kind(ours[kindField]) == routeKind; rank++ {
		if posted(rank, TokensField)&BadExpertBit != 0 {
			f.BadExpertRank.Store(uint64(rank + 1))
		}
	}
	return true
}

// Take returns the likeliest root cause of what has been recorded, and forgets the rest. It leaves a timeout alone.
func (f *Faults) Take() error {
	if f.RefusingRank.Load()|f.Disagreement.Load()|f.BadExpert.Load()|f.BadExpertRank.Load()|f.Overflow.Load()|
		f.ReroutedToken.Load()|f.InvalidHandle.Load()|f.PackedOverflow.Load() == 0 {
		return nil
	}
	refusing, overflow, disagreement := f.RefusingRank.Swap(0), f.Overflow.Swap(0), f.Disagreement.Swap(0)
	badExpert, badExpertRank, rerouted := f.BadExpert.Swap(0), f.BadExpertRank.Swap(0), f.ReroutedToken.Swap(0)
	invalid, packedOverflow := f.InvalidHandle.Swap(0), f.PackedOverflow.Swap(0)
	switch {
	case refusing != 0:
		return fmt.Errorf("rank %d rejected its own arguments or was interrupted, so the call delivered nothing", refusing-1)
	case disagreement != 0:
		rank, kind, field := int(disagreement>>48)-1, Kind(uint8(disagreement>>40)), int(uint8(disagreement>>32))
		return fmt.Errorf("rank %d %s where this rank %s, but all ranks must agree; the call delivered nothing", rank,
			describeField(kind, field, int(uint16(disagreement>>16))), describeField(kind, field, int(uint16(disagreement))))
	case badExpert != 0:
		return fmt.Errorf("topk_idx holds %d, but each entry must be -1 or from 0 to num_experts - 1; that slot was "+
			"not sent", int64(badExpert))
	case overflow != 0:
		return fmt.Errorf("%d rows arrived, but num_worst_tokens left room for %d; the rest were dropped, and come back "+
			"from a combine as NaN", overflow>>32, uint32(overflow))
	case packedOverflow != 0:
		return fmt.Errorf("%d rows arrived, but a call that does not wait for their count has room for %d: tokens name an "+
			"expert more than once, or are more than a layer's graph_tokens; the call delivered nothing", packedOverflow>>32, uint32(packedOverflow))
	case invalid != 0:
		return errors.New("handle is " + invalidHandle + ", so the call delivered nothing")
	case badExpertRank != 0:
		return fmt.Errorf("topk_idx on rank %d holds an expert id out of range; that slot was not sent", badExpertRank-1)
	}
	return fmt.Errorf("topk_idx[%d] of low_latency_combine names an expert that the dispatch did not send that slot "+
		"to, but must be as it was dispatched; that token's result is NaN", rerouted-1)
}

// ForgetTimeout follows a reset. Ranks that had gone are still gone.
func (f *Faults) ForgetTimeout() {
	for rank := range f.WaitStatuses {
		f.WaitStatuses[rank].Store(uint64(KeepWaiting))
	}
	f.Unfinished.Store(0)
	f.TimedOut.Store(0)
}

// Lost says that a wait has given up.
func (f *Faults) Lost() bool { return f.TimedOut.Load() != 0 }

// UnfinishedError reads the record of a combine that gave up on its GEMM, and is nil if none has.
func (f *Faults) UnfinishedError() error {
	record := f.Unfinished.Load()
	if record == 0 {
		return nil
	}
	return fmt.Errorf("a signal of local expert %d stayed at %d, but must reach threshold or src_signal_expect_value, and "+
		"not pass it, within the timeout; this buffer is now out of step with its peers, so build a new one", record>>32-1, int32(record))
}
