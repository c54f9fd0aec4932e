package cpu

import (
	"slices"
	"unsafe"

	kernels "moego/kernels/cpu"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// partial is some of a token's top-k slots, whose rows come back as one sum. It is the twin of Partial in partials.cuh.
type partial struct {
	key, rank int
	slot      int   // among the token's return slots
	covers    []int // the top-k slots
}

// partialsOf takes the expert of each top-k slot, or -1, and returns their partials in the order of a sum.
func (h *Backend) partialsOf(c *protocol.Call, experts []int64, byIsland bool) (partials []partial) {
	s, kind := c.Shape, c.Partials()
	for j, expert := range experts {
		rank := s.RankOf(expert)
		next := partial{key: rank, rank: rank, slot: rank}
		switch {
		case rank < 0:
			continue
		case kind.Padded && s.TopK > s.Experts:
			next.key, next.slot = j, int(expert)
		case kind.Padded:
			next.key, next.slot = j, slices.Index(experts, expert)
		case kind.BySlot:
			next.key, next.slot = j, j
		case byIsland:
			next.key, next.slot = h.islands.Of[rank], 0
		case kind.ReturnSlots(s) == s.TopK:
			next.slot = j
		}
		if i := slices.IndexFunc(partials, func(earlier partial) bool { return earlier.key == next.key }); i >= 0 {
			next.covers = partials[i].covers
			partials = slices.Delete(partials, i, i+1)
		}
		next.covers = append(next.covers, j)
		partials = append(partials, next)
	}
	if c.Reduction.InRankOrder {
		slices.SortFunc(partials, func(a, b partial) int { return a.key - b.key })
	}
	return partials
}

// slotIn finds a return slot among some that lie side by side.
func slotIn(c *protocol.Call, slots []byte, index int) []byte {
	return slots[index*c.Slots.SlotBytes:][:c.Slots.SlotBytes]
}

// sum is a token's, in FP32.
type sum []float32

// start begins a sum from a token's biases.
func (t sum) start(c *protocol.Call, token int) {
	clear(t)
	for i := range c.Biases {
		if c.Biases[i].Present() {
			t.add(rowOf[byte](&c.Biases[i], token, 2*len(t)), 1)
		}
	}
}

func (t sum) add(row []byte, factor float32) { kernels.AddRow(t, reinterpret[uint16](row), factor) }

func (t sum) round(row []byte) { kernels.RoundRow(t, reinterpret[uint16](row)) }

// outputsOf has a token's sums and weights. Their rows may have gaps between them.
func outputsOf(c *protocol.Call, token int) (values []byte, weights []int32) {
	if c.ReturnsWeights() {
		weights = unsafe.Slice((*int32)(c.Out.TopKWeights.At(0, token, 0)), c.Shape.TopK)
	}
	return unsafe.Slice((*byte)(c.Out.Values.At(0, token, 0)), c.Row.ValueBytes), weights
}

func (h *Backend) sendPartials(c *protocol.Call) {
	s, handle, width := c.Shape, h.arrays(c), protocol.RouteColumns+c.Shape.TopK
	experts, rows, total := make([]int64, s.TopK), make([]int, s.TopK), make(sum, s.Hidden)
	for index := range min(int(handle.Arrivals[0]), len(handle.Routes)/width) {
		route := handle.Routes[index*width:][:width]
		source, token := int(route[0])/s.Capacity, int(route[0])%s.Capacity
		if route[0] < 0 || source >= s.Ranks || h.ignores(source) {
			continue
		}
		for j, row := range route[protocol.RouteColumns:] {
			experts[j], rows[j] = -1, index
			if c.IsExpanded() {
				rows[j] = int(row)
			}
			if row >= 0 && rows[j] < c.In.Values.Count()/s.Hidden {
				// Only padded rows have several matrices, and only their return slots depend on which expert it is.
				experts[j] = int64(h.Rank*s.LocalExperts() + rows[j]/c.ResultRows())
			}
		}
		slots := h.returnSlots(c, source, token)
		for _, part := range h.partialsOf(c, experts, false) {
			writePartial(c, part, rows, total, slotIn(c, slots, part.slot))
		}
	}
}

// returnSlots starts with those that this island's ranks write the partials of a source's token to.
func (h *Backend) returnSlots(c *protocol.Call, source, token int) []byte {
	m, tokenBytes := h.slotIslands, c.Partials().ReturnSlots(c.Shape)*c.Slots.SlotBytes
	if m.IsStaged(source) {
		return staged(c, c.Messages.PartialsAt+(slices.Index(m.ForwardedRanks, source)*c.Shape.Capacity+token)*tokenBytes)
	}
	return h.area(m.Writer(source), c.Slots.RowsAt+(m.ReturnRegions[source]*c.Shape.Capacity+token)*tokenBytes)
}

// writePartial is given the row of each top-k slot, and room for a sum.
func writePartial(c *protocol.Call, part partial, rows []int, total sum, slot []byte) {
	clear(total)
	weights := tensor.Elements[int32](&c.In.TopKWeights)
	for i, j := range part.covers {
		factor, entry := float32(1), rows[j]*c.Shape.TopK+j
		if c.IsExpanded() {
			entry = rows[j]
		}
		if c.Reduction.Weighs {
			factor = reinterpret[float32](weights)[entry]
		}
		if c.ReturnsWeights() {
			wordsAfterScales(c, slot)[j] = weights[entry]
		}
		if c.IsExpanded() || i == 0 {
			total.add(rowOf[byte](&c.In.Values, rows[j], c.Row.ValueBytes), factor)
		}
	}
	total.round(slot)
}

// addPartial also copies its weights, if they go back.
func (t sum) addPartial(c *protocol.Call, part partial, slot []byte, factor float32, weights []int32) {
	t.add(slot, factor)
	for i := 0; i < len(part.covers) && c.ReturnsWeights(); i++ {
		weights[part.covers[i]] = wordsAfterScales(c, slot)[part.covers[i]]
	}
}

// returned is the twin of place_of in slots_combine.cuh.
func (h *Backend) returned(c *protocol.Call, messageOf []int, token int, part partial) []byte {
	kind, message := c.Partials(), messageOf[part.rank]
	if !kind.ByIsland && h.islands.IsLocalPeer(part.rank) {
		return slotIn(c, h.delivered(part.rank, c.Slots.RowsAt), token*kind.ReturnSlots(c.Shape)+part.slot)
	}
	if !kind.ByIsland && message > messageOf[h.Rank] {
		message--
	}
	slots := kind.MessageSlots(c.Shape)
	return slotIn(c, staged(c, c.Messages.Rows.ReceiveAt), (message*c.Messages.Tokens[h.Rank]+token)*slots+part.slot%slots)
}

// weighedPartials are those that a combine of padded rows sums, with the factor of each. The rows in one message have been
// weighed and summed already, and count at the last of their top-k slots.
func (h *Backend) weighedPartials(c *protocol.Call, messageOf []int, token int, partials []partial) (kept []partial, factors []float32) {
	given, weights := rowOf[int64](&c.In.TopKIdx, token, c.Shape.TopK), rowOf[float32](&c.In.TopKWeights, token, c.Shape.TopK)
	partials = slices.DeleteFunc(partials, func(part partial) bool { return given[part.key] == -1 })
	for i, part := range partials {
		isInMessage := func(later partial) bool { return messageOf[later.rank] == messageOf[part.rank] }
		switch {
		case h.islands.IsLocalPeer(part.rank):
			kept, factors = append(kept, part), append(factors, weights[part.key])
		case !slices.ContainsFunc(partials[i+1:], isInMessage):
			kept, factors = append(kept, part), append(factors, 1)
		}
	}
	return kept, factors
}

// checkGivenIDs is the twin of check_expert_id in slots_combine.cuh.
func (h *Backend) checkGivenIDs(s protocol.Shape, token int, given, dispatched []int64) (valid bool) {
	for j, expertID := range given {
		if !s.IsExpertID(expertID) {
			h.faults.BadExpert.Store(uint64(expertID))
			return false
		}
		if expertID != -1 && expertID != dispatched[j] {
			h.faults.ReroutedToken.Store(uint64(token + 1))
			return false
		}
	}
	return true
}

// sumPartials writes NaN for a token that has lost a row, so that it cannot be taken for a result.
func (h *Backend) sumPartials(c *protocol.Call, agreed bool) {
	s, messageOf, total := c.Shape, h.slotIslands.MessageOf(), make(sum, c.Shape.Hidden)
	expertIDs := reinterpret[int64](h.arrays(c).ExpertIDs)
	for token := range s.Tokens {
		dispatched, given := expertIDs[token*s.TopK:][:s.TopK], rowOf[int64](&c.In.TopKIdx, token, s.TopK)
		values, weights := outputsOf(c, token)
		if !agreed || !h.checkGivenIDs(s, token, given, dispatched) {
			fillWithNaN(values)
			fill(weights, -1)
			continue
		}
		clear(weights)
		total.start(c, token)
		partials := h.partialsOf(c, dispatched, c.Reduction.OnIslands)
		factors := slices.Repeat([]float32{1}, len(partials))
		if c.IsPadded() {
			partials, factors = h.weighedPartials(c, messageOf, token, partials)
		}
		for i, part := range partials {
			if !h.masks(part.rank) {
				total.addPartial(c, part, h.returned(c, messageOf, token, part), factors[i], weights)
			}
		}
		total.round(values)
		for j, expertID := range dispatched {
			if !c.IsPadded() && !s.IsExpertID(expertID) {
				fillWithNaN(values)
				if weights != nil {
					weights[j] = -1
				}
			}
		}
	}
}
