package ep

import (
	"math"
	"slices"
	"time"

	"moego/pkg/cuda"
)

// A line is a connection that carries transfers between islands, and can only be aborted whole. A buffer has one for
// all its ranks. One that shrinks has one to each peer instead, and no relays, so that no pair depends on a third rank.

const (
	// bereavedLimit is how long a transfer may go on once a process on this host has ended, which may only have
	// finished its last call sooner.
	bereavedLimit = 500 * time.Millisecond
	// unevenBit is set in the pulse of normal mode's rows, where it may have finished any amount sooner. There it
	// counts only if it had work left.
	unevenBit = 2
	// abortTime is allowed for a dropped line to get out of the way of those that a GPU has queued behind it.
	abortTime = 2 * time.Second
)

// lineClock times a line's current transfer.
type lineClock struct {
	pulse             uint64
	since, bereavedAt time.Time
	excused           bool
	notBefore         time.Time
}

func (l *lineClock) overdue(pulse uint64, bereaved bool, timeout time.Duration) bool {
	now := time.Now()
	if pulse != l.pulse {
		*l = lineClock{pulse: pulse, since: now}
	}
	if !bereaved {
		l.bereavedAt = time.Time{}
	} else if l.bereavedAt.IsZero() {
		l.bereavedAt = now
	}
	if l.excused {
		timeout *= 2
	}
	return pulse != 0 && (now.Sub(l.since) > timeout && now.After(l.notBefore) || bereaved && now.Sub(l.bereavedAt) > bereavedLimit)
}

// checkLines drops the lines to single peers that are overdue, and says whether the one for all ranks is.
func (r *relayBackend) checkLines() bool {
	record, timeout := r.faults(), r.config.Timeout
	if !r.pairwise {
		if !r.onGPU {
			timeout = math.MaxInt64 // gloo has its own, and gives a cause
		}
		pulse, counts := r.pulse(0), record.hasEnded
		if pulse&unevenBit != 0 {
			counts = record.hasEndedBusy
		}
		return r.clocks[0].overdue(pulse, ranksWhere(counts) != nil, timeout)
	}
	for _, rank := range ranksWhere(r.hasLine) {
		if !r.clocks[rank].overdue(r.pulse(rank), record.hasEnded(rank), timeout) {
			continue
		}
		r.drop(rank)
		for later := rank + 1; r.onGPU && later < r.config.Ranks; later++ {
			r.clocks[later].notBefore = time.Now().Add(abortTime)
		}
	}
	return false
}

func (r *relayBackend) hasLine(rank int) bool {
	return r.pairwise && rank < r.config.Ranks && rank != r.config.Rank && !r.isDropped(rank)
}

// pairing is what a call on lines to each peer has learnt from the headers. Each pair settles alone whether to transfer
// rows, because its two ranks may not hear the same others.
type pairing struct {
	partners  []int               // whose rows this rank's are exchanged for
	committed map[signature][]int // the others that have queued a transfer, which must be met although none will read it
}

func (h headers) pair() pairing {
	p, ours := pairing{committed: map[signature][]int{}}, signature(h.to(0)).sizes()
	for rank := range h.ranks {
		switch stamp, theirs := h.from(rank)[stampWord], signature(h.from(rank)).sizes(); {
		case stamp != absent && theirs == ours:
			p.partners = append(p.partners, rank)
		case stamp&commits != 0:
			p.committed[theirs] = append(p.committed[theirs], rank)
		}
	}
	return p
}

// skipped lists the peers that a transfer leaves out. With no partners given, all ranks are.
func (r *relayBackend) skipped(partners []int) []int {
	return ranksWhere(func(rank int) bool {
		return rank < len(r.islands.of) && rank != r.islands.rank &&
			(r.heedsMask && r.maskedByHand[rank] || r.isDropped(rank) || partners != nil && !slices.Contains(partners, rank))
	})
}

// Drop says that the line to a peer has failed. The peer is masked from then on, and normal-mode calls fail.
func (b *Buffer) Drop(rank int) error {
	return b.relayed(func() error { b.relay.drop(rank); return nil })
}

// Lines lists the peers whose lines the caller must abort, and those that have been waited for for half the timeout.
// Like MustAbort, which it follows, it never waits.
func (b *Buffer) Lines() (dropped, slow []int) {
	b.watched(func(r *relayBackend) {
		dropped = ranksWhere(r.isDropped)
		slow = ranksWhere(func(rank int) bool {
			return r.hasLine(rank) && r.clocks[rank].pulse != 0 && time.Since(r.clocks[rank].since) > b.Timeout/2
		})
	})
	return dropped, slow
}

// Excuse doubles the timeout of the current transfer with a peer, which is itself waiting for another. It never waits.
func (b *Buffer) Excuse(rank int) { b.watched(func(r *relayBackend) { r.clocks[rank].excused = true }) }

func (b *Buffer) watched(work func(*relayBackend)) {
	if b.relay == nil {
		return
	}
	b.relay.watching.Lock()
	defer b.relay.watching.Unlock()
	if !b.relay.closed {
		work(b.relay)
	}
}

// EndTransfer follows the transfer on a line to one peer, on a GPU on its stream, and so stops its clock.
func (b *Buffer) EndTransfer(rank int, stream cuda.Stream) error {
	return b.relayed(func() error { return b.relay.endTransfer(rank, stream) })
}

func (c *Config) lines() int {
	if c.Shrinks {
		return c.Ranks
	}
	return 1
}

// Farewell says that the process is about to exit with its work done. Only its caller can know that of a GPU's.
func (b *Buffer) Farewell() error {
	return b.relayed(func() error { return b.beacon.SetIdle(!b.pending) })
}

// showIdle keeps the beacon up to date on the CPU, where a call has ended once it has received.
func (b *Buffer) showIdle() error {
	if b.relay == nil || b.relay.onGPU {
		return nil
	}
	return b.beacon.SetIdle(!b.pending && b.current.kind != routeKind)
}
