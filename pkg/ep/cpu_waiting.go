package ep

import (
	"runtime"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

const (
	spinTime     = 50 * time.Microsecond // before a wait starts to sleep, since ranks may outnumber cores
	pollInterval = 50 * time.Microsecond
	sliceTime    = 50 * time.Millisecond // before a wait returns to the caller
)

func (h *cpuBackend) stateOf(rank int) *state { return &reinterpret[state](h.memory.Ranks[rank])[0] }

func (h *cpuBackend) masks(rank int) bool { return h.heedsMask && h.mask.masked[rank] != 0 }

// ignores leaves out the masked ranks but this one, whose own signature and expert ids it still needs.
func (h *cpuBackend) ignores(rank int) bool { return h.masks(rank) && rank != h.Rank }

// awaitSignatures waits a short while for every rank's, and says whether the waiting is over.
func (h *cpuBackend) awaitSignatures(waitTimes []int64) bool {
	start := time.Now()
	if h.waiting.IsZero() {
		h.waiting = start
	}
	for !h.pollSignatures(waitTimes) {
		switch elapsed := time.Since(start); {
		case elapsed > min(sliceTime, h.Timeout):
			return h.giveUpOnSome(waitTimes)
		case elapsed > spinTime:
			time.Sleep(pollInterval)
		default:
			runtime.Gosched()
		}
	}
	return true
}

// pollSignatures notes those that have arrived, and adds the nanoseconds that each took to waitTimes.
func (h *cpuBackend) pollSignatures(waitTimes []int64) (all bool) {
	all = true
	for rank := range h.arrived {
		if h.arrived[rank] || h.ignores(rank) {
			continue
		}
		h.arrived[rank] = (h.signal(rank, 0, rank*signatureFields+tokensField).Load()^h.tag())>>16 == 0
		all = all && h.arrived[rank]
		if h.arrived[rank] && waitTimes != nil {
			waitTimes[rank] += time.Since(h.waiting).Nanoseconds()
		}
	}
	return all
}

// giveUpOnSome is the twin of arrives_in_time in masking.cuh, and of the end of a spin in link.cuh.
func (h *cpuBackend) giveUpOnSome(waitTimes []int64) (over bool) {
	waited, waitStatuses := time.Since(h.waiting), make([]waitStatus, h.Ranks)
	for rank := range waitStatuses {
		limit := h.Timeout
		if h.heedsMask && h.stateOf(h.Rank).notices[rank].Load() == heldUpIn(h.number()-1) {
			limit *= 2
		}
		waitStatuses[rank] = h.statusOfWait(h.islands.writer(rank), waited, limit)
	}
	h.pollSignatures(waitTimes)
	for rank, found := range waitStatuses {
		switch {
		case h.ignores(rank):
		case h.arrived[rank] || found == keepWaiting:
			if h.heedsMask && waited > h.Timeout/2 {
				h.notify(rank, heldUpIn(h.number()))
			}
		case h.heedsMask && rank != h.Rank:
			h.mask.masked[rank] = 1
			h.notify(rank, left)
		default:
			h.giveUpOn(h.islands.writer(rank), found)
		}
	}
	return h.broken() || h.pollSignatures(waitTimes)
}

// statusOfWait and the three below have their twins in deadline.cuh.
func (h *cpuBackend) statusOfWait(writer int, waited, limit time.Duration) waitStatus {
	switch {
	case waited > limit:
		return late
	case h.record.absences[writer].Load() != 0 || h.stateOf(h.Rank).notices[writer].Load() == left:
		return gone
	}
	return keepWaiting
}

func (h *cpuBackend) notify(rank int, notice uint32) {
	if rank != h.Rank && h.islands.isLocalPeer(rank) {
		h.stateOf(rank).notices[h.Rank].Store(notice)
	}
}

func (h *cpuBackend) giveUpOn(writer int, found waitStatus) {
	h.record.waitStatuses[writer].Store(uint64(found))
	h.breakBuffer()
}

func (h *cpuBackend) breakBuffer() {
	if !h.broken() {
		h.stateOf(h.Rank).broken = 1
		for rank := range h.Ranks {
			h.notify(rank, left)
		}
	}
	h.record.timedOut.Store(1)
}

func (h *cpuBackend) broken() bool { return h.stateOf(h.Rank).broken != 0 }

func (h *cpuBackend) hasBeenReset(cuda.Stream) (bool, error) { return !h.broken(), nil }

func (h *cpuBackend) editMask(edit *maskEdit, _ cuda.Stream) error {
	if edit.status.Present() {
		copy(tensor.Elements[int32](&edit.status), h.mask.masked[:])
		return nil
	}
	for rank := edit.first; rank < edit.end; rank++ {
		if edit.masks {
			h.mask.masked[rank] = 1
			continue
		}
		h.mask.unmaskings += uint32(h.mask.masked[rank])
		h.mask.masked[rank] = 0
		h.stateOf(h.Rank).notices[rank].Store(0)
	}
	return nil
}
