package cpu

import (
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// ringSequences prepares what a call through the rings has left to do once the ranks have, or have not, agreed.
func (h *Backend) ringSequences(c *protocol.Call, agreed bool) []sequence {
	if c.OnlyCounts() {
		return h.route(c, agreed)
	}
	stored := h.arrays(c).DispatchID[0]
	dispatchID := h.dispatchIDToPost(stored)
	if uint16(dispatchID) != uint16(stored) { // a routing that failed has been reported already, but an outdated one has not
		h.faults.InvalidHandle.Store(1)
	}
	if c.Operation == protocol.Dispatch {
		return h.dispatchThroughRings(c, agreed && dispatchID != protocol.InvalidDispatchID)
	}
	return h.combineThroughRings(c, agreed && dispatchID != protocol.InvalidDispatchID)
}

func (h *Backend) dispatchThroughRings(c *protocol.Call, agreed bool) []sequence {
	if c.Round == nil || c.Round.FirstSource == 0 || !agreed {
		fillWithNaN(tensor.Elements[byte](&c.Out.TopKIdx))
	}
	if !agreed {
		fillWithNaN(tensor.Elements[byte](&c.Out.Values))
		return nil
	}
	// No room at all is a request to drop the rows.
	if received := int(h.arrays(c).SourceEnds[h.Ranks*h.Ranks-1]); received > c.Room && c.Room > 0 {
		h.faults.Overflow.Store(uint64(received)<<32 | uint64(c.Room))
	}
	rings, packed := h.ringsOf(c), make([]byte, c.Rings.SlotBytes)
	return rings.sequences(c,
		func(token int, positions []int32) {
			if c.Round != nil {
				copy(packed, forwardedSlot(c, token))
			} else {
				packRingSlot(c, token, packed)
			}
			fillSlots(packed, positions, rings.outgoing)
		},
		func(sender, index, row int) {
			if row < c.Room {
				h.placeRingSlot(c, rings.incoming(sender, index), row)
			}
		})
}

// slots finds a token's slot from a place that it goes to and its position there.
type slots func(place, position int) []byte

func fillSlots(packed []byte, positions []int32, slot slots) {
	for place, position := range positions {
		if position >= 0 {
			copy(slot(place, int(position)), packed)
		}
	}
}

// packRingSlot writes a slot as rings_dispatch.cuh describes it.
func packRingSlot(c *protocol.Call, token int, slot []byte) {
	packToken(c, token, slot)
	topK := c.Shape.TopK
	words := wordsAfterScales(c, slot)[topK:]
	for j, expertID := range rowOf[int64](&c.In.TopKIdx, token, topK) {
		words[j] = int32(expertID)
		if !c.Shape.IsExpertID(expertID) {
			words[j] = -1 // routing has reported it
		}
	}
	words[topK] = int32(token)
}

func (h *Backend) placeRingSlot(c *protocol.Call, slot []byte, row int) {
	placeRow(c, slot, 0, row)
	words, topK := wordsAfterScales(c, slot), c.Shape.TopK
	experts, weights := rowOf[int64](&c.Out.TopKIdx, row, topK), rowOf[int32](&c.Out.TopKWeights, row, topK)
	clear(weights)
	for j, expert := range words[topK:][:topK] {
		if c.Shape.RankOf(int64(expert)) == h.Rank {
			experts[j], weights[j] = int64(int(expert)%c.Shape.LocalExperts()), words[j]
		}
	}
	if !c.Repeats {
		tensor.Elements[int32](&c.Handle.SourceTokens)[row] = words[2*topK]
	}
}

func (h *Backend) combineThroughRings(c *protocol.Call, agreed bool) []sequence {
	if !agreed {
		for token := range c.Shape.Tokens {
			values, weights := outputsOf(c, token)
			fillWithNaN(values)
			fill(weights, -1)
		}
		return nil
	}
	rings, total := h.ringsOf(c), make(sum, c.Shape.Hidden)
	return rings.sequences(c,
		func(token int, positions []int32) { total.sumSlots(c, token, positions, rings.incoming) },
		func(receiver, index, row int) {
			slot := rings.outgoing(receiver, index)
			if row >= c.ResultRows() { // the dispatch overflowed
				fillWithNaN(slot)
				return
			}
			copy(slot, rowOf[byte](&c.In.Values, row, c.Row.ValueBytes))
			copy(wordsAfterScales(c, slot), rowOf[int32](&c.In.TopKWeights, row, c.Shape.TopK))
		})
}

// sumSlots writes a token's sums.
func (t sum) sumSlots(c *protocol.Call, token int, positions []int32, slot slots) {
	values, words := outputsOf(c, token)
	weights := reinterpret[float32](words)
	clear(weights)
	t.start(c, token)
	for place, position := range positions {
		if position < 0 {
			continue
		}
		row := slot(place, int(position))
		t.add(row, 1)
		for j := range weights {
			weights[j] += reinterpret[float32](wordsAfterScales(c, row))[j]
		}
	}
	t.round(values)
}
