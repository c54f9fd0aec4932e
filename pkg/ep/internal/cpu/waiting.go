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

// sequence is some items that a call takes in order, such as its tokens or one peer's rows. A rank works on them all in turn
// and never blocks on one, which is what separate warps do on a GPU.
type sequence struct {
	next, count int
	try         func(item int) (awaitedRank int)
}

// moved is what try returns when it has done its item.
const moved = -1

// signatureSequences wait for every rank's signature, and add the nanoseconds that each took to waitTimes.
func (h *Backend) signatureSequences(waitTimes []int64) (sequences []sequence) {
	for rank := range h.Ranks {
		sequences = append(sequences, sequence{count: 1, try: func(int) int {
			if h.posted(rank, protocol.TokensField) < 0 {
				return h.islands.Writer(rank)
			}
			if waitTimes != nil && !h.ignores(rank) {
				waitTimes[rank] += time.Since(h.waiting).Nanoseconds()
			}
			return moved
		}})
	}
	return sequences
}

// runSequences works on the current call's for a short while, and says whether they have ended or been given up.
func (h *Backend) runSequences() (over bool) {
	for start := time.Now(); ; {
		switch progressed, awaited := h.advance(); {
		case !progressed && awaited == nil:
			return true
		case time.Since(start) > min(protocol.WaitSlice, h.Timeout):
			return h.giveUpOnSome(awaited)
		case !progressed && time.Since(h.waiting) > spinTime:
			time.Sleep(pollInterval)
		case !progressed:
			runtime.Gosched()
		}
	}
}

// advance tries each sequence once, and lists the ranks that hold some up. Each row starts the timeout afresh.
func (h *Backend) advance() (progressed bool, awaited []int) {
	for i := range h.sequences {
		if s := &h.sequences[i]; s.next < s.count {
			if rank := s.try(s.next); rank == moved {
				s.next, progressed = s.next+1, true
			} else {
				awaited = append(awaited, rank)
			}
		}
	}
	if progressed && h.streaming {
		h.waiting = time.Now()
	}
	return progressed, awaited
}

// giveUpOnSome is the twin of arrives_in_time in masking.cuh, and of the end of a spin in link.cuh. It tries once more
// before it gives up, since a signal may have come just before its rank went.
func (h *Backend) giveUpOnSome(awaited []int) (over bool) {
	waited, statuses := time.Since(h.waiting), make([]protocol.WaitStatus, h.Ranks)
	for _, rank := range awaited {
		statuses[rank] = h.statusOfWait(rank, waited)
	}
	progressed, awaited := h.advance()
	for _, rank := range awaited {
		switch {
		case progressed || statuses[rank] == protocol.KeepWaiting:
		case h.heedsMask && rank != h.Rank:
			h.mask.Masked[rank] = 1
			h.notify(rank, protocol.Left)
		default:
			h.giveUpOn(rank, statuses[rank])
		}
	}
	for rank := range h.Ranks {
		if h.heedsMask && waited > h.Timeout/2 && !h.ignores(rank) {
			h.notify(rank, protocol.HeldUpIn(h.number))
		}
	}
	return h.broken()
}

// statusOfWait and the three below have their twins in deadline.cuh.
func (h *Backend) statusOfWait(writer int, waited time.Duration) protocol.WaitStatus {
	notice := h.stateOf(h.Rank).Notices[writer].Load()
	isExtended := h.heedsMask && notice == protocol.HeldUpIn(h.number-1)
	switch {
	case waited > 2*h.Timeout || waited > h.Timeout && !isExtended:
		return protocol.Late
	case h.faults.Absences[writer].Load() != 0 || notice == protocol.Left:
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
		lastRun := reinterpret[int64](h.arrays(c).Runs)[(expert+1)*s.Ranks-1]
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
