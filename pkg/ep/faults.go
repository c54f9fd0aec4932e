package ep

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
)

// badExpertSignal stands for an id out of range, so that every rank sees it and fails the same call.
const badExpertSignal = 0xFFFF

const invalidHandle = "the handle of a dispatch that failed, that came before a reset, or that left out ranks which have been unmasked since"

// faults is where a call records what only it could see. For a GPU it lies in mapped host memory.
type faults struct {
	timedOut        atomic.Uint64
	refusingRank    atomic.Uint64 // plus one
	disagreement    atomic.Uint64 // 16 bits each: rank + 1, our kind << 8 | field, its value, our value
	badExpert       atomic.Uint64 // the id itself, never 0
	badExpertRank   atomic.Uint64 // plus one
	overflow        atomic.Uint64 // rows received << 32 | rows that there was room for
	reroutedToken   atomic.Uint64 // plus one
	invalidHandle   atomic.Uint64
	unfinished      atomic.Uint64 // local expert + 1 << 32 | the signal that a combine gave up on
	elasticOverflow atomic.Uint64 // like overflow, for the rows of an elastic dispatch

	lastGeneration atomic.Uint64 // no fault, but here it outlasts a reset

	waitStatuses [MaxRanks]atomic.Uint64 // on the ranks that waits gave up on
	absences     [MaxRanks]atomic.Uint64 // each a peer.Absence, written by the host
}

// compare says whether every rank's signature agrees with ours, and records the first that does not.
func (f *faults) compare(ours signature, ranks int, posted func(rank, field int) int) bool {
	for rank := range ranks {
		if kind(posted(rank, kindField)) == refusalKind {
			f.refusingRank.Store(uint64(rank + 1))
			return false
		}
		for field, value := range ours[:tokensField] {
			if theirs := posted(rank, field); theirs != int(value) {
				f.disagreement.Store(uint64(rank+1)<<48 | uint64(ours[kindField])<<40 | uint64(field)<<32 | uint64(theirs)<<16 | uint64(value))
				return false
			}
		}
	}
	for rank := 0; rank < ranks && kind(ours[kindField]) == routeKind; rank++ {
		if posted(rank, tokensField)&badExpertBit != 0 {
			f.badExpertRank.Store(uint64(rank + 1))
		}
	}
	return true
}

// take returns the likeliest root cause of what has been recorded, and forgets the rest. It leaves a timeout alone.
func (f *faults) take() error {
	if f.refusingRank.Load()|f.disagreement.Load()|f.badExpert.Load()|f.badExpertRank.Load()|f.overflow.Load()|
		f.reroutedToken.Load()|f.invalidHandle.Load()|f.elasticOverflow.Load() == 0 {
		return nil
	}
	refusing, overflow, disagreement := f.refusingRank.Swap(0), f.overflow.Swap(0), f.disagreement.Swap(0)
	badExpert, badExpertRank, rerouted := f.badExpert.Swap(0), f.badExpertRank.Swap(0), f.reroutedToken.Swap(0)
	invalid, elasticOverflow := f.invalidHandle.Swap(0), f.elasticOverflow.Swap(0)
	switch {
	case refusing != 0:
		return fmt.Errorf("rank %d rejected its own arguments or was interrupted, so the call delivered nothing", refusing-1)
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
	case elasticOverflow != 0:
		return fmt.Errorf("%d rows arrived, but a call that does not wait for their count has room for %d: tokens name an "+
			"expert more than once, or are more than a layer's graph_tokens; the call delivered nothing", elasticOverflow>>32, uint32(elasticOverflow))
	case invalid != 0:
		return errors.New("handle is " + invalidHandle + ", so the call delivered nothing")
	case badExpertRank != 0:
		return fmt.Errorf("topk_idx on rank %d holds an expert id out of range; that slot was not sent", badExpertRank-1)
	}
	return fmt.Errorf("topk_idx[%d] of low_latency_combine names an expert that the dispatch did not send that slot "+
		"to, but must be as it was dispatched; that token's result is NaN", rerouted-1)
}

// forgetTimeout follows a reset. Ranks that had gone are still gone.
func (f *faults) forgetTimeout() {
	for rank := range f.waitStatuses {
		f.waitStatuses[rank].Store(uint64(keepWaiting))
	}
	f.unfinished.Store(0)
	f.timedOut.Store(0)
}

func (f *faults) lost() bool { return f.timedOut.Load() != 0 }

// Fault reports, once, what an earlier call found wrong on a GPU. It does not wait for calls that are still queued.
// A *MissingRanksError is reported until the buffer's memory has been zeroed.
func (b *Buffer) Fault() error { return b.locked(b.fault) }

func (b *Buffer) fault() error {
	if err := b.earlier; err != nil {
		b.earlier = nil
		b.backend.faults().badExpert.Store(0) // a layout and its dispatch would each report the same id
		b.backend.faults().badExpertRank.CompareAndSwap(uint64(b.Rank+1), 0)
		return err
	}
	var err error
	if record := b.backend.faults(); record.lost() {
		reset, readErr := b.backend.hasBeenReset(b.current.stream) // which also lets the other waits end
		if b.lost == nil {
			err = b.takeFault()
		}
		if !reset {
			return cmp.Or(readErr, b.lost)
		}
		b.lost = nil
		record.forgetTimeout()
	}
	if err == nil {
		err = b.takeFault()
	}
	if err != nil {
		return fmt.Errorf("an earlier call on this buffer failed: %w", err)
	}
	return nil
}

// ForgetFaults drops what a call has found whose results nobody will read. A broken buffer stays broken.
func (b *Buffer) ForgetFaults() error {
	return b.locked(func() error {
		if record := b.backend.faults(); !record.lost() {
			b.earlier = nil
			_ = record.take()
		}
		return nil
	})
}

// IsBroken says whether a wait has given up, so that no call can succeed.
func (b *Buffer) IsBroken() (broken bool, err error) {
	err = b.locked(func() error { broken = b.backend.faults().lost(); return nil })
	return broken, err
}

// currentFault is for a call that has ended on the device.
func (b *Buffer) currentFault() error {
	if b.backend.faults().lost() {
		return b.fault()
	}
	return b.takeFault()
}

func (b *Buffer) takeFault() error {
	record := b.backend.faults()
	if !record.lost() {
		return record.take()
	}
	if b.lost == nil {
		_ = record.take() // the rest follows from it
		b.watch.Poll()    // a peer may have seen a death first
		missing := record.missing(&b.Config)
		b.lost = missing
		if b.internode != nil {
			b.lost = b.internode.explain(missing)
		}
		if unfinished := record.unfinished.Load(); unfinished != 0 {
			b.lost = unfinishedError(unfinished)
		}
	}
	return b.lost
}
