package ep

import (
	"sync/atomic"
	"time"

	"moego/pkg/tensor"
)

// step is one of a call's sequences of items, such as its tokens or one peer's rows. A rank works on them all in turn
// and never blocks on one, which is what separate warps do on a GPU.
type step struct {
	next, count int
	try         func(item int) (awaitedRank int)
}

// moved is what try returns when it has done its item.
const moved = -1

const wideBits = 24

func (h *cpuBackend) wideSignal(rank, offset, index int) *atomic.Uint64 {
	return &reinterpret[atomic.Uint64](h.memory.Ranks[rank][offset:])[index]
}

func (h *cpuBackend) wideTag() uint64 { return h.streamNumber | 1<<(63-wideBits) }

func (h *cpuBackend) postWide(rank, offset, index, value int) {
	h.wideSignal(rank, offset, index).Store(h.wideTag()<<wideBits | uint64(value)%(1<<wideBits))
}

// readWide returns -1 for a signal that this call has not had.
func (h *cpuBackend) readWide(offset, index int) int {
	word := h.wideSignal(h.Rank, offset, index).Load()
	if (word^h.wideTag()<<wideBits)>>wideBits != 0 {
		return -1
	}
	return int(word % (1 << wideBits))
}

// clearOutdatedRings is the twin of clear_outdated_rings in rings.cuh.
func (h *cpuBackend) clearOutdatedRings(rings ringLayout) {
	if current := &h.stateOf(h.Rank).ringsAreCurrent; *current == 0 {
		clear(h.memory.Ranks[h.Rank][rings.countsAt:rings.slotsAt])
		*current = 1
	}
}

// cpuRings is the twin of Rings in rings.cuh. It knows ranks by their index among the local peers.
type cpuRings struct {
	*cpuBackend
	ringLayout
}

func (r cpuRings) slot(owner, sender, row int) []byte {
	return r.memory.Ranks[r.islands.localPeers[owner]][r.slotsAt+(sender*r.depth+row%r.depth)*r.slotBytes:][:r.slotBytes]
}

func (r cpuRings) outgoing(receiver, row int) []byte { return r.slot(receiver, r.islands.index(), row) }
func (r cpuRings) incoming(sender, row int) []byte   { return r.slot(r.islands.index(), sender, row) }

func (r cpuRings) hasRoom(receiver, row int) bool {
	return row < r.depth || r.readWide(r.freedAt, receiver*r.depth+row%r.depth) == row/r.depth-1
}

func (r cpuRings) hasRow(sender, row int) bool {
	return r.readWide(r.filledAt, sender*r.depth+row%r.depth) == row/r.depth
}

func (r cpuRings) mark(offset, peer, row int) {
	r.postWide(r.islands.localPeers[peer], offset, r.islands.index()*r.depth+row%r.depth, row/r.depth)
}

// steps returns the token side and each peer's row side. Each waits until its ranks are ready, and then marks them.
func (r cpuRings) steps(routing *Routing, sendsTokens bool, token func(token int, positions []int32), row func(peer, index, row int)) []step {
	tokenReady, tokenMark, rowReady, rowMark := r.hasRoom, r.filledAt, r.hasRow, r.freedAt
	if !sendsTokens {
		tokenReady, tokenMark, rowReady, rowMark = rowReady, rowMark, tokenReady, tokenMark
	}
	steps := []step{{count: routing.Positions.Size(-2), try: func(item int) int {
		positions := rowOf[int32](&routing.Positions, item, len(r.islands.localPeers))
		for rank, position := range positions {
			if position >= 0 && !tokenReady(rank, int(position)) {
				return rank
			}
		}
		token(item, positions)
		for rank, position := range positions {
			if position >= 0 {
				r.mark(tokenMark, rank, int(position))
			}
		}
		return moved
	}}}
	rows := make([][]int, len(r.islands.localPeers)) // those that each peer sends, in its order
	for source, next := 0, 0; source < r.Ranks; source++ {
		for peer := r.islands.forwarders[source]; next < int(tensor.Elements[int32](&routing.Ends)[source*r.Ranks]); next++ {
			rows[peer] = append(rows[peer], next)
		}
	}
	for peer := range rows {
		steps = append(steps, step{count: len(rows[peer]), try: func(index int) int {
			if !rowReady(peer, index) {
				return peer
			}
			row(peer, index, rows[peer][index])
			r.mark(rowMark, peer, index)
			return moved
		}})
	}
	return steps
}

// runSteps works on the current call's steps for a short while, and says whether the call has ended.
func (h *cpuBackend) runSteps() bool {
	for start := time.Now(); ; {
		var awaited []int
		if progressed := h.advance(&awaited); progressed {
			h.waiting = time.Now()
		} else if awaited == nil {
			return true
		} else if time.Since(h.waiting) > spinTime {
			time.Sleep(pollInterval)
		}
		if time.Since(start) > min(sliceTime, h.Timeout) {
			return h.giveUpOnRows(awaited)
		}
	}
}

// advance tries each step once, and lists the local peers that hold steps up.
func (h *cpuBackend) advance(awaited *[]int) (progressed bool) {
	for i := range h.steps {
		if s := &h.steps[i]; s.next < s.count {
			if localPeer := s.try(s.next); localPeer == moved {
				s.next, progressed = s.next+1, true
			} else {
				*awaited = append(*awaited, h.islands.localPeers[localPeer])
			}
		}
	}
	return progressed
}

// giveUpOnRows tries once more before it gives up, since a mark may have come just before its rank went.
func (h *cpuBackend) giveUpOnRows(awaited []int) bool {
	waitStatuses := make([]waitStatus, h.Ranks)
	for _, rank := range awaited {
		waitStatuses[rank] = h.statusOfWait(rank, time.Since(h.waiting), h.Timeout)
	}
	awaited = nil
	if h.advance(&awaited) {
		h.waiting = time.Now()
		return false
	}
	for _, rank := range awaited {
		if waitStatuses[rank] != keepWaiting {
			h.giveUpOn(rank, waitStatuses[rank])
		}
	}
	return h.broken()
}
