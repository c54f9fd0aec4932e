package cpu

import (
	"cmp"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// clearOutdatedRings is the twin of clear_outdated_rings in rings.cuh.
func (h *Backend) clearOutdatedRings(layout protocol.RingLayout) {
	if current := &h.stateOf(h.Rank).RingsAreCurrent; *current == 0 {
		clear(h.memory.Ranks[h.Rank][layout.CountsAt:layout.SlotsAt])
		*current = 1
	}
}

// rings is the twin of Rings in rings.cuh. It knows ranks by their index among the local peers.
type rings struct {
	*Backend
	protocol.RingLayout
	depth int
}

func (h *Backend) ringsOf(c *protocol.Call) rings { return rings{h, c.Rings, int(c.Rings.Depth)} }

func (r rings) memoryOf(localPeer, offset int) []byte {
	return r.memory.Ranks[r.islands.LocalPeers[localPeer]][offset:]
}

func (r rings) slot(owner, sender, row int) []byte {
	return r.memoryOf(owner, r.SlotsAt+sender*r.RingBytes+row%r.depth*r.SlotBytes)[:r.SlotBytes]
}

func (r rings) outgoing(receiver, row int) []byte { return r.slot(receiver, r.islands.Index(), row) }
func (r rings) incoming(sender, row int) []byte   { return r.slot(r.islands.Index(), sender, row) }

func (r rings) hasRoom(receiver, row int) bool {
	return row < r.depth || r.read(r.memoryOf(r.islands.Index(), r.FreedAt), receiver*r.depth+row%r.depth) == row/r.depth-1
}

func (r rings) hasRow(sender, row int) bool {
	return r.read(r.memoryOf(r.islands.Index(), r.FilledAt), sender*r.depth+row%r.depth) == row/r.depth
}

func (r rings) mark(offset, peer, row int) {
	r.post(r.memoryOf(peer, offset), r.islands.Index()*r.depth+row%r.depth, row/r.depth)
}

// sequences returns the token side and each peer's row side. Each waits until its ranks are ready, and then marks them.
func (r rings) sequences(c *protocol.Call, token func(token int, positions []int32), row func(peer, index, row int)) []sequence {
	tokenReady, tokenMark, rowReady, rowMark := r.hasRoom, r.FilledAt, r.hasRow, r.FreedAt
	if c.Operation == protocol.Combine {
		tokenReady, tokenMark, rowReady, rowMark = rowReady, rowMark, tokenReady, tokenMark
	}
	round := cmp.Or(c.Round, &protocol.Round{EndSource: r.Ranks})
	sequences := []sequence{{next: round.FirstToken, count: c.Shape.Tokens, try: func(item int) int {
		positions := rowOf[int32](&c.Handle.Positions, item, len(r.islands.LocalPeers))
		for rank, position := range positions {
			if position >= 0 && !tokenReady(rank, int(position)) {
				return r.islands.LocalPeers[rank]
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
	rows := make([][]int, len(r.islands.LocalPeers)) // those that each peer sends, in its order
	earlier := make([]int, len(rows))                // how many of them earlier rounds have taken
	ends := tensor.Elements[int32](&c.Handle.SourceEnds)
	for turn, source := range r.islands.SourceOrder(c.Operation, c.Compacted.IsLarge)[:round.EndSource] {
		peer, first := r.islands.Forwarders[source], 0
		if source > 0 {
			first = int(ends[(source-1)*r.Ranks])
		}
		for next := first; next < int(ends[source*r.Ranks]); next++ {
			rows[peer] = append(rows[peer], next)
		}
		if turn < round.FirstSource {
			earlier[peer] = len(rows[peer])
		}
	}
	for peer := range rows {
		sequences = append(sequences, sequence{next: earlier[peer], count: len(rows[peer]), try: func(index int) int {
			if !rowReady(peer, index) {
				return r.islands.LocalPeers[peer]
			}
			row(peer, index, rows[peer][index])
			r.mark(rowMark, peer, index)
			return moved
		}})
	}
	return sequences
}
