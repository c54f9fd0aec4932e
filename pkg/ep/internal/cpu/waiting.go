package cpu

import (
	"runtime"
	"sync/atomic"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

const (
	spinTime     = 50 * time.Microsecond // before a wait starts to sleep, since ranks may outnumber cores
	pollInterval = 50 * time.Microsecond
)

func (h *Backend) stateOf(rank int) *protocol.State {
	return &reinterpret[protocol.State](h.memory.Ranks[rank])[0]
}

func (h *Backend) masks(rank int) bool { return h.heedsMask && h.mask.Masked[rank] != 0 }

// ignores leaves out the masked ranks but this one, whose own signature and expert ids it still needs.
func (h *Backend) ignores(rank int) bool { return h.masks(rank) && rank != h.Rank }

// awaitSignatures waits a short while for every rank's, and says whether the waiting is over.
func (h *Backend) awaitSignatures(waitTimes []int64) bool {
	start := time.Now()
	if h.waiting.IsZero() {
		h.waiting = start
	}
	for !h.pollSignatures(waitTimes) {
		switch elapsed := time.Since(start); {
		case elapsed > min(protocol.WaitSlice, h.Timeout):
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
func (h *Backend) pollSignatures(waitTimes []int64) (all bool) {
	all = true
	for rank := range h.arrived {
		if h.arrived[rank] || h.ignores(rank) {
			continue
		}
		h.arrived[rank] = h.posted(rank, protocol.TokensField) >= 0
		all = all && h.arrived[rank]
		if h.arrived[rank] && waitTimes != nil {
			waitTimes[rank] += time.Since(h.waiting).Nanoseconds()
		}
	}
	return all
}

// giveUpOnSome is the twin of arrives_in_time in masking.cuh, and of the end of a spin in link.cuh.
func (h *Backend) giveUpOnSome(waitTimes []int64) (over bool) {
	waited, waitStatuses := time.Since(h.waiting), make([]protocol.WaitStatus, h.Ranks)
	for rank := range waitStatuses {
		limit := h.Timeout
		if h.heedsMask && h.stateOf(h.Rank).Notices[rank].Load() == protocol.HeldUpIn(h.number-1) {
			limit *= 2
		}
		waitStatuses[rank] = h.statusOfWait(h.islands.Writer(rank), waited, limit)
	}
	h.pollSignatures(waitTimes)
	for rank, found := range waitStatuses {
		switch {
		case h.ignores(rank):
		case h.arrived[rank] || found == protocol.KeepWaiting:
			if h.heedsMask && waited > h.Timeout/2 {
				h.notify(rank, protocol.HeldUpIn(h.number))
			}
		case h.heedsMask && rank != h.Rank:
			h.mask.Masked[rank] = 1
			h.notify(rank, protocol.Left)
		default:
			h.giveUpOn(h.islands.Writer(rank), found)
		}
	}
	return h.broken() || h.pollSignatures(waitTimes)
}

// statusOfWait and the three below have their twins in deadline.cuh.
func (h *Backend) statusOfWait(writer int, waited, limit time.Duration) protocol.WaitStatus {
	switch {
	case waited > limit:
		return protocol.Late
	case h.faults.Absences[writer].Load() != 0 || h.stateOf(h.Rank).Notices[writer].Load() == protocol.Left:
		return protocol.Gone
	}
	return protocol.KeepWaiting
}

func (h *Backend) notify(rank int, notice uint32) {
	if rank != h.Rank && h.islands.IsLocalPeer(rank) {
		h.stateOf(rank).Notices[h.Rank].Store(notice)
	}
}

func (h *Backend) giveUpOn(writer int, found protocol.WaitStatus) {
	h.faults.WaitStatuses[writer].Store(uint64(found))
	h.BreakBuffer()
}

// BreakBuffer makes this call and all later ones fail, and tells the local peers not to wait for this rank.
func (h *Backend) BreakBuffer() {
	if !h.broken() {
		h.stateOf(h.Rank).Broken = 1
		for rank := range h.Ranks {
			h.notify(rank, protocol.Left)
		}
	}
	h.faults.TimedOut.Store(1)
}

func (h *Backend) broken() bool { return h.stateOf(h.Rank).Broken != 0 }

// pollTiles waits a short while for a combine's GEMM, and says whether the waiting is over. Only another thread can end it.
func (h *Backend) pollTiles(c *protocol.Call) (over bool) {
	s, p, start := c.Shape, &c.Progress, time.Now()
	for expert := 0; p.Present() && expert < s.LocalExperts(); expert++ {
		tileRows, tiles := p.Tiles(s)
		lastRun := reinterpret[int64](c.Arrays(h.islands).Runs)[(expert+1)*s.Ranks-1]
		signals := rowOf[atomic.Int32](&p.Signals, expert, tiles)
		for tile := 0; tile < tiles && tile*tileRows < int(lastRun>>32)+int(int32(lastRun)); {
			switch value := signals[tile].Load(); {
			case value == int32(p.Finished):
				tile++
			case p.TileRows != 0 && int(value) > p.Finished || time.Since(h.holding) > h.Timeout:
				h.faults.Unfinished.Store(uint64(expert+1)<<32 | uint64(uint32(value)))
				h.BreakBuffer()
				return true
			case time.Since(start) > protocol.WaitSlice:
				return false
			default:
				time.Sleep(pollInterval)
			}
		}
	}
	return true
}

// HasBeenReset reads the rank's state, which zeroing the memory clears.
func (h *Backend) HasBeenReset(cuda.Stream) (bool, error) { return !h.broken(), nil }

// EditMask takes effect at once.
func (h *Backend) EditMask(edit *protocol.MaskEdit, _ cuda.Stream) error {
	if edit.Status.Present() {
		copy(tensor.Elements[int32](&edit.Status), h.mask.Masked[:])
		return nil
	}
	for rank := edit.First; rank < edit.End; rank++ {
		if edit.Masks {
			h.mask.Masked[rank] = 1
			continue
		}
		h.mask.Unmaskings += uint32(h.mask.Masked[rank])
		h.mask.Masked[rank] = 0
		h.stateOf(h.Rank).Notices[rank].Store(0)
	}
	return nil
}
