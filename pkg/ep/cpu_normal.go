package ep

import (
	"bytes"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// normalSteps prepares what a normal-mode call has left to do once the ranks have, or have not, agreed.
func (h *cpuBackend) normalSteps(c *call, agreed bool) []step {
	if c.kind == routeKind {
		return h.routeSteps(c, agreed)
	}
	dispatchID := h.dispatchIDToPost(c.dispatchID())
	if uint16(dispatchID) != uint16(c.dispatchID()) { // a routing that failed has been reported already, but an outdated one has not
		h.record.invalidHandle.Store(1)
	}
	if c.kind == normalDispatchKind {
		return h.normalDispatchSteps(c, agreed && dispatchID != invalidDispatchID)
	}
	return h.normalCombineSteps(c, agreed && dispatchID != invalidDispatchID)
}

func (c *call) dispatchID() int32 { return tensor.Elements[int32](&c.routing().DispatchID)[0] }

// fillWithNaN makes every value NaN, or every integer -1.
func fillWithNaN(memory []byte) { copy(memory, bytes.Repeat([]byte{0xFF}, len(memory))) }

func rowOf[T any](v *tensor.View, row, length int) []T {
	return tensor.Elements[T](v)[row*length:][:length]
}

func (h *cpuBackend) normalDispatchSteps(c *call, agreed bool) []step {
	s, rings := &c.normalDispatch, cpuRings{h, c.rows.rings}
	capacity := s.Received.Values.Size(-2)
	fillWithNaN(tensor.Elements[byte](&s.Received.TopKIdx))
	if !agreed {
		fillWithNaN(tensor.Elements[byte](&s.Received.Values))
		return nil
	}
	if received := int(tensor.Elements[int32](&s.Routing.Ends)[h.Ranks*h.Ranks-1]); received > capacity && capacity > 0 { // no room at all is a request to drop them
		h.record.overflow.Store(uint64(received)<<32 | uint64(capacity))
	}
	packed := make([]byte, rings.slotBytes)
	return rings.steps(&s.Routing, true,
		func(token int, positions []int32) {
			if c.packed.Present() {
				copy(packed, rowOf[byte](&c.packed, token, c.packed.Size(-1)))
			} else {
				h.packToken(c, token, packed)
			}
			fillSlots(packed, positions, rings.outgoing)
		},
		func(sender, index, row int) {
			if row < capacity {
				h.unpackRow(c, rings.incoming(sender, index), row)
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

// pack writes a token's values and scales to a slot, and returns the words after them.
func (r rowSpec) pack(t *Rows, castsFP8 bool, token int, slot []byte) []int32 {
	words := reinterpret[int32](slot[r.rowBytes:])
	if castsFP8 {
		cpu.QuantiseRow(rowOf[uint16](&t.Values, token, r.rowBytes), slot, reinterpret[float32](slot[r.rowBytes:]), false)
		return words[r.scaleWords:]
	}
	copy(slot, rowOf[byte](&t.Values, token, r.rowBytes))
	for i := range r.scaleWords {
		words[i] = *(*int32)(t.Scales.At(0, token, i))
	}
	return words[r.scaleWords:]
}

// packToken writes a slot as normal_dispatch.cuh describes it.
func (h *cpuBackend) packToken(c *call, token int, slot []byte) {
	t, topK := &c.normalDispatch.Tokens, c.shape.TopK
	words := c.rows.pack(t, c.normalDispatch.CastFP8, token, slot)
	for j, expertID := range rowOf[int64](&t.TopKIdx, token, topK) {
		words[j] = int32(expertID)
		if !c.shape.isExpertID(expertID) {
			words[j] = -1 // routing has reported it
		}
	}
	copy(words[topK:], rowOf[int32](&t.TopKWeights, token, topK))
	words[2*topK] = int32(token)
}

func (h *cpuBackend) unpackRow(c *call, slot []byte, row int) {
	r, topK := &c.normalDispatch.Received, c.shape.TopK
	words := reinterpret[int32](slot[c.rows.rowBytes:])
	copy(rowOf[byte](&r.Values, row, c.rows.rowBytes), slot)
	words = words[copy(rowOf[int32](&r.Scales, row, c.rows.scaleWords), words):]
	experts, weights := rowOf[int64](&r.TopKIdx, row, topK), rowOf[int32](&r.TopKWeights, row, topK)
	clear(weights)
	for j, expert := range words[:topK] {
		if local := int(expert) - h.Rank*c.shape.LocalExperts(); local >= 0 && local < c.shape.LocalExperts() {
			experts[j], weights[j] = int64(local), words[topK+j]
		}
	}
	if c.normalDispatch.SourceTokens.Present() {
		tensor.Elements[int32](&c.normalDispatch.SourceTokens)[row] = words[2*topK]
	}
}

func (h *cpuBackend) normalCombineSteps(c *call, agreed bool) []step {
	g, rings, hidden, topK := &c.normalCombine, cpuRings{h, c.rows.rings}, c.shape.Hidden, c.shape.TopK
	if !agreed {
		fillWithNaN(tensor.Elements[byte](&g.Sums.Values))
		fillWithNaN(tensor.Elements[byte](&g.Sums.TopKWeights))
		return nil
	}
	sums := make([]float32, hidden)
	return rings.steps(&g.Routing, false,
		func(token int, positions []int32) { c.sumSlots(token, positions, rings.incoming, sums) },
		func(receiver, index, row int) {
			slot := rings.outgoing(receiver, index)
			if row >= g.Results.Values.Size(-2) { // the dispatch overflowed
				fillWithNaN(slot)
				return
			}
			copy(slot, rowOf[byte](&g.Results.Values, row, 2*hidden))
			copy(slot[2*hidden:], rowOf[byte](&g.Results.TopKWeights, row, 4*topK))
		})
}

func startFromBiases(sums []float32, biases *[2]tensor.View, token int) {
	clear(sums)
	for i := range biases {
		if biases[i].Present() {
			cpu.AddRow(sums, rowOf[uint16](&biases[i], token, len(sums)))
		}
	}
}

// sumSlots writes a token's sums, whose rows may have gaps between them. The scratch has a value for each channel.
func (c *call) sumSlots(token int, positions []int32, slot slots, scratch []float32) {
	g, hidden := &c.normalCombine, c.shape.Hidden
	weights := unsafe.Slice((*float32)(g.Sums.TopKWeights.At(0, token, 0)), c.shape.TopK)
	clear(weights)
	startFromBiases(scratch, &g.Biases, token)
	for place, position := range positions {
		if position < 0 {
			continue
		}
		row := slot(place, int(position))
		cpu.AddRow(scratch, reinterpret[uint16](row))
		for j := range weights {
			weights[j] += reinterpret[float32](row[2*hidden:])[j]
		}
	}
	cpu.RoundRow(scratch, unsafe.Slice((*uint16)(g.Sums.Values.At(0, token, 0)), hidden))
}
