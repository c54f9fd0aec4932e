package internode

import (
	"math"
	"slices"
	"time"

	"moego/pkg/ep/internal/protocol"
)

// A communicator carries transfers between islands, and can only be aborted whole. A buffer has one for all its ranks.
// One that shrinks has one to each peer instead, and no forwarders, so that no pair depends on a third rank.

const (
	// peerEndedLimit is how long a transfer may go on once a process on this host has ended, which may only have
	// finished its last call sooner.
	peerEndedLimit = 500 * time.Millisecond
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

// isOverdue says whether the communicator for all ranks is, and drops the overdue ones to single peers.
func (r *Backend) isOverdue() bool {
	record, timeout := r.device.Faults(), r.config.Timeout
	if !r.pairwise {
		if !r.onGPU {
			timeout = math.MaxInt64 // gloo has its own, and gives a cause
		}
		transferID, counts := r.Watch().TransferIDs[0].Load(), record.HasEnded
		if transferID&protocol.UnevenBit != 0 { // so a process may have finished any amount sooner
			counts = record.HasEndedBusy
		}
		return r.clocks[0].overdue(transferID, protocol.RanksWhere(counts) != nil, timeout)
	}
	for _, rank := range protocol.RanksWhere(r.hasCommunicator) {
		if !r.clocks[rank].overdue(r.Watch().TransferIDs[rank].Load(), record.HasEnded(rank), timeout) {
			continue
		}
		r.Watch().Dropped[rank].Store(1)
		for later := rank + 1; r.onGPU && later < r.config.Ranks; later++ {
			r.clocks[later].notBefore = time.Now().Add(abortTime)
		}
	}
	return false
}

func (r *Backend) hasCommunicator(rank int) bool {
	return r.pairwise && rank < r.config.Ranks && rank != r.config.Rank && !r.Watch().IsDropped(rank)
}

// pairing is what a call with a communicator to each peer has learnt from the headers. Each pair decides alone whether
// to transfer rows, because its two ranks may not get headers from the same others.
type pairing struct {
	partners []int            // whose rows this rank's are exchanged for
	queued   []queuedTransfer // by the others, which need a dummy one
}

type queuedTransfer struct {
	signature protocol.Signature
	ranks     []int
}

func pair(h protocol.Headers) (p pairing) {
	ours := protocol.Signature(h.To(0)).Sizes()
	for rank := range h.Ranks {
		switch stamp, theirs := h.From(rank)[protocol.StampWord], protocol.Signature(h.From(rank)).Sizes(); {
		case stamp != protocol.Absent && theirs == ours:
			p.partners = append(p.partners, rank)
		case stamp&protocol.Optimistic != 0:
			p.addQueued(theirs, rank)
		}
	}
	return p
}

// addQueued puts the ranks that make the same call together. Each makes its first transfer with all its peers before its
// second with any, so dummies for one rank at a time could wait in a cycle.
func (p *pairing) addQueued(signature protocol.Signature, rank int) {
	i := slices.IndexFunc(p.queued, func(queued queuedTransfer) bool { return queued.signature == signature })
	if i < 0 {
		i, p.queued = len(p.queued), append(p.queued, queuedTransfer{signature: signature})
	}
	p.queued[i].ranks = append(p.queued[i].ranks, rank)
}

// skipped lists the peers that a transfer leaves out. With no partners given, all ranks are.
func (r *Backend) skipped(partners []int) []int {
	return protocol.RanksWhere(func(rank int) bool {
		return rank < len(r.islands.Of) && rank != r.islands.Rank &&
			(r.heedsMask && r.maskedByHand[rank] || r.Watch().IsDropped(rank) || partners != nil && !slices.Contains(partners, rank))
	})
}

// Report says what the client of the calls must do about the transfers that it has queued on a GPU.
type Report struct {
	AbortsAll bool  // since they may never end
	Dropped   []int // the peers whose communicators it must abort
	Slow      []int // those whose transfers have taken half the timeout
}

// CheckCommunicators is for a thread of the client's own to ask now and then. Like the next, it never waits.
func (r *Backend) CheckCommunicators() Report {
	r.watching.Lock()
	defer r.watching.Unlock()
	if r.closed {
		return Report{AbortsAll: r.aborted}
	}
	if !r.aborted && (r.Watch().Mismatched.Load() != 0 || r.lost() || r.isOverdue()) {
		r.aborted = true
		r.Abort()
	}
	return Report{r.aborted, protocol.RanksWhere(r.Watch().IsDropped), protocol.RanksWhere(func(rank int) bool {
		return r.hasCommunicator(rank) && r.clocks[rank].transferID != 0 && time.Since(r.clocks[rank].since) > r.config.Timeout/2
	})}
}

// ExtendTimeout doubles the timeout of the current transfer with a peer, which is itself waiting for another.
func (r *Backend) ExtendTimeout(rank int) {
	r.watching.Lock()
	defer r.watching.Unlock()
	r.clocks[rank].extended = true
}
