package ep

import (
	"slices"
	"time"

	"moego/pkg/cuda"
)

// A line is a connection that carries transfers between islands, and can only be aborted whole. A buffer has one for
// all its ranks. One that shrinks has one to each peer instead, and no relays, so that no pair depends on a third rank.

// bereavedLimit is how long a transfer may go on once a process on this host has ended. That process may only have
// finished its last call sooner.
const bereavedLimit = 500 * time.Millisecond

// lineClock times a line's current transfer.
type lineClock struct {
	pulse    uint64 // differs for each transfer, and is 0 between them
	bereaved bool
	since    time.Time
}

func (l *lineClock) overdue(pulse uint64, bereaved bool, timeout time.Duration) bool {
	if pulse != l.pulse || bereaved != l.bereaved {
		*l = lineClock{pulse, bereaved, time.Now()}
	}
	if bereaved {
		timeout = min(timeout, bereavedLimit)
	}
	return pulse != 0 && time.Since(l.since) > timeout
}

func (f *faults) anyHasEnded() bool { return ranksWhere(f.hasEnded) != nil }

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
			(r.maskedByHand[rank] || r.isDropped(rank) || partners != nil && !slices.Contains(partners, rank))
	})
}

// Drop says that the line to a peer has failed. The peer is masked from then on, and normal-mode calls fail.
func (b *Buffer) Drop(rank int) error {
	return b.relayed(func() error { b.relay.drop(rank); return nil })
}

// Dropped lists the peers whose lines the caller must abort. Like MustAbort, which it follows, it never waits.
func (b *Buffer) Dropped() []int {
	if b.relay == nil {
		return nil
	}
	b.relay.watching.Lock()
	defer b.relay.watching.Unlock()
	return ranksWhere(func(rank int) bool { return !b.relay.closed && b.relay.isDropped(rank) })
}

// EndTransfer follows the transfer on a line to one peer, on its stream, and so stops its clock.
func (b *Buffer) EndTransfer(rank int, stream cuda.Stream) error {
	return b.relayed(func() error { return b.relay.endTransfer(rank, stream) })
}
