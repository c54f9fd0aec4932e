package ep

import (
	"math"
	"slices"
	"time"

	"moego/pkg/cuda"
)

// A communicator carries transfers between islands, and can only be aborted whole. A buffer has one for all its ranks.
// One that shrinks has one to each peer instead, and no forwarders, so that no pair depends on a third rank.

const (
	// peerEndedLimit is how long a transfer may go on once a process on this host has ended, which may only have
	// finished its last call sooner.
	peerEndedLimit = 500 * time.Millisecond
	// unevenBit is set in the transfer id of normal mode's rows, where that process may have finished any amount
	// sooner. Its end then counts only if it had work left.
	unevenBit = 2
	// abortTime is allowed for an aborted communicator to get out of the way of those that a GPU has queued behind it.
	abortTime = 2 * time.Second
)

// transferClock times a communicator's current transfer.
type transferClock struct {
	transferID         uint64
	since, peerEndedAt time.Time
	extended           bool
	notBefore          time.Time
}

func (l *transferClock) overdue(transferID uint64, peerEnded bool, timeout time.Duration) bool {
	now := time.Now()
	if transferID != l.transferID {
		*l = transferClock{transferID: transferID, since: now}
	}
	if !peerEnded {
		l.peerEndedAt = time.Time{}
	} else if l.peerEndedAt.IsZero() {
		l.peerEndedAt = now
	}
	if l.extended {
		timeout *= 2
	}
	return transferID != 0 && (now.Sub(l.since) > timeout && now.After(l.notBefore) || peerEnded && now.Sub(l.peerEndedAt) > peerEndedLimit)
}

// checkCommunicators drops the overdue communicators to single peers, and says whether the one for all ranks is
// overdue.
func (r *internodeBackend) checkCommunicators() bool {
	record, timeout := r.faults(), r.config.Timeout
	if !r.pairwise {
		if !r.onGPU {
			timeout = math.MaxInt64 // gloo has its own, and gives a cause
		}
		transferID, counts := r.transferID(0), record.hasEnded
		if transferID&unevenBit != 0 {
			counts = record.hasEndedBusy
		}
		return r.clocks[0].overdue(transferID, ranksWhere(counts) != nil, timeout)
	}
	for _, rank := range ranksWhere(r.hasCommunicator) {
		if !r.clocks[rank].overdue(r.transferID(rank), record.hasEnded(rank), timeout) {
			continue
		}
		r.drop(rank)
		for later := rank + 1; r.onGPU && later < r.config.Ranks; later++ {
			r.clocks[later].notBefore = time.Now().Add(abortTime)
		}
	}
	return false
}

func (r *internodeBackend) hasCommunicator(rank int) bool {
	return r.pairwise && rank < r.config.Ranks && rank != r.config.Rank && !r.isDropped(rank)
}

// pairing is what a call with a communicator to each peer has learnt from the headers. Each pair decides alone whether
// to transfer rows, because its two ranks may not get headers from the same others.
type pairing struct {
	partners []int               // whose rows this rank's are exchanged for
	queued   map[signature][]int // the others that have queued a transfer, and so need a dummy one
}

func (h headers) pair() pairing {
	p, ours := pairing{queued: map[signature][]int{}}, signature(h.to(0)).sizes()
	for rank := range h.ranks {
		switch stamp, theirs := h.from(rank)[stampWord], signature(h.from(rank)).sizes(); {
		case stamp != absent && theirs == ours:
			p.partners = append(p.partners, rank)
		case stamp&optimistic != 0:
			p.queued[theirs] = append(p.queued[theirs], rank)
		}
	}
	return p
}

// skipped lists the peers that a transfer leaves out. With no partners given, all ranks are.
func (r *internodeBackend) skipped(partners []int) []int {
	return ranksWhere(func(rank int) bool {
		return rank < len(r.islands.of) && rank != r.islands.rank &&
			(r.heedsMask && r.maskedByHand[rank] || r.isDropped(rank) || partners != nil && !slices.Contains(partners, rank))
	})
}

// Drop says that the communicator to a peer has failed. The peer is masked from then on, and normal-mode calls fail.
func (b *Buffer) Drop(rank int) error {
	return b.acrossIslands(func() error { b.internode.drop(rank); return nil })
}

// Communicators lists the peers whose communicators the caller must abort, and those whose transfers have taken half
// the timeout. Like MustAbort, which it follows, it never waits.
func (b *Buffer) Communicators() (dropped, slow []int) {
	b.watched(func(r *internodeBackend) {
		dropped = ranksWhere(r.isDropped)
		slow = ranksWhere(func(rank int) bool {
			return r.hasCommunicator(rank) && r.clocks[rank].transferID != 0 && time.Since(r.clocks[rank].since) > b.Timeout/2
		})
	})
	return dropped, slow
}

// ExtendTimeout doubles the timeout of the current transfer with a peer, which is itself waiting for another. It never
// waits.
func (b *Buffer) ExtendTimeout(rank int) {
	b.watched(func(r *internodeBackend) { r.clocks[rank].extended = true })
}

func (b *Buffer) watched(work func(*internodeBackend)) {
	if b.internode == nil {
		return
	}
	b.internode.watching.Lock()
	defer b.internode.watching.Unlock()
	if !b.internode.closed {
		work(b.internode)
	}
}

// EndTransfer follows the transfer with one peer, on a GPU on its stream, and so stops its clock.
func (b *Buffer) EndTransfer(rank int, stream cuda.Stream) error {
	return b.acrossIslands(func() error { return b.internode.endTransfer(rank, stream) })
}

func (c *Config) communicators() int {
	if c.Shrinks {
		return c.Ranks
	}
	return 1
}

// MarkCleanExit says that the process is about to exit with its work done. Only the caller can know that of a GPU's
// work.
func (b *Buffer) MarkCleanExit() error {
	return b.acrossIslands(func() error { return b.livenessFile.SetIdle(!b.pending) })
}

// showIdle keeps the liveness file up to date on the CPU, where a call has ended once it has received.
func (b *Buffer) showIdle() error {
	if b.internode == nil || b.internode.onGPU {
		return nil
	}
	return b.livenessFile.SetIdle(!b.pending && b.current.kind != routeKind)
}
