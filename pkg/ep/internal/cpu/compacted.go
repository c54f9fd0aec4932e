package cpu

import (
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// The twins of the jobs in compacted.cuh.

func (h *packer) NumberForIslands(c *protocol.Call) error {
	islands := h.islands.Count()
	sent, reached := tensor.Elements[int32](&c.Handle.Sent), make([]bool, c.Shape.Tokens*islands)
	clear(sent)
	for i, goes := range tensor.Elements[bool](&c.InRank) {
		if goes {
			sent[i%h.Ranks]++
			reached[i/h.Ranks*islands+h.islands.Of[i%h.Ranks]] = true
		}
	}
	numberTokens(tensor.Elements[int32](&c.Handle.Positions), sent[h.Ranks:], func(token, island int) bool { return reached[token*islands+island] })
	return nil
}

func forwardedSlot(c *protocol.Call, token int) []byte {
	return staged(c, c.Compacted.ForwardedAt+token*c.CompactedSlotBytes())[:c.CompactedSlotBytes()]
}

func (h *packer) NumberForLocalPeers(c *protocol.Call) error {
	peers := h.islands.LocalPeers
	positions := tensor.Elements[int32](&c.Handle.Forwarded)[:c.Round.EndToken*len(peers)]
	numberTokens(positions, make([]int32, len(peers)), func(token, peer int) bool {
		return forwardedSlot(c, token)[int(c.Rings.UsedBytes)+peers[peer]] != 0
	})
	return nil
}

func (h *packer) RenumberForCombine(c *protocol.Call) error {
	l, peers, dispatched := &c.Compacted, len(h.islands.LocalPeers), tensor.Elements[int32](&c.Handle.Forwarded)
	numberTokens(reinterpret[int32](staged(c, l.PositionsAt)), make([]int32, peers), func(token, peer int) bool {
		return dispatched[(token+l.OwnTokens)%l.Forwarded*peers+peer] >= 0
	})
	return nil
}

func compactedSlots(c *protocol.Call) slots {
	return func(island, position int) []byte {
		return rowOf[byte](&c.Staging, c.Compacted.IslandStarts[island]+position, c.CompactedSlotBytes())
	}
}

func (h *packer) CompactTokens(c *protocol.Call) error {
	packed := make([]byte, c.CompactedSlotBytes())
	for token := range c.Shape.Tokens {
		packRingSlot(c, token, packed)
		if c.InRank.Present() {
			copy(packed[int(c.Rings.UsedBytes):], rowOf[byte](&c.InRank, token, h.Ranks))
		}
		fillSlots(packed, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(c))
	}
	return nil
}

func (h *packer) SumCompacted(c *protocol.Call) error {
	total := make(sum, c.Shape.Hidden)
	for token := range c.Shape.Tokens {
		total.sumSlots(c, token, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(c))
	}
	return nil
}
