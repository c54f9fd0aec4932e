package ep

import (
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// partial is some of a token's top-k slots, whose rows come back as one sum. It is the twin of Partial in
// kernels/elastic.
type partial struct {
	key, rank int
	slot      int   // among the token's return slots
	covers    []int // the top-k slots
}

// partialsOf takes the rank of each top-k slot, or -1, and returns their partials in the order of a sum.
func (h *cpuBackend) partialsOf(c *call, ranks []int, byIsland bool) (partials []partial) {
	for j, rank := range ranks {
		if rank < 0 {
			continue
		}
		next := partial{key: rank, rank: rank, slot: rank}
		if c.reduction.bySlot {
			next.key = j
		}
		if c.reduction.returnSlots(c.shape) == len(ranks) {
			next.slot = j
		}
		if byIsland {
			next.key, next.slot = h.islands.of[rank], 0
		}
		if i := slices.IndexFunc(partials, func(earlier partial) bool { return earlier.key == next.key }); i >= 0 {
			next.covers = partials[i].covers
			partials = slices.Delete(partials, i, i+1)
		}
		next.covers = append(next.covers, j)
		partials = append(partials, next)
	}
	if c.elasticCombine.ByRank {
		slices.SortFunc(partials, func(a, b partial) int { return a.key - b.key })
	}
	return partials
}

// ranksOf gives -1 for a slot that has no valid expert.
func ranksOf[ID int32 | int64](s Shape, experts []ID) (ranks []int) {
	for _, expert := range experts {
		rank := -1
		if expert >= 0 && expert < ID(s.Experts) {
			rank = int(expert) / s.LocalExperts()
		}
		ranks = append(ranks, rank)
	}
	return ranks
}

// returnSlot finds one among slots that lie side by side.
func (c *call) returnSlot(slots []byte, index int) []byte {
	return slots[index*c.layout.rowBytes:][:c.layout.rowBytes]
}

func (c *call) weightsIn(slot []byte) []int32 { return reinterpret[int32](slot[2*c.shape.Hidden:]) }

func (h *cpuBackend) sendPartials(c *call) {
	s, r := c.shape, c.elasticCombine
	arrivals := int(tensor.Elements[int32](&r.Handle.Record)[h.islands.recordOf(s).arrivalsAt])
	weights, ranks, rows := tensor.Elements[float32](&r.Results.TopKWeights), make([]int, s.TopK), make([]int, s.TopK)
	for arrivalIndex := range min(arrivals, r.Handle.Sources.Size(-2)) {
		source := rowOf[int32](&r.Handle.Sources, arrivalIndex, sourceColumns+s.TopK)
		if source[0] < 0 || int(source[0]) >= s.ExpertRows() {
			continue
		}
		for j, row := range source[sourceColumns:] {
			ranks[j], rows[j] = -1, arrivalIndex
			if r.Expanded {
				rows[j] = int(row)
			}
			if row >= 0 && rows[j] < r.Results.Values.Size(-2) {
				ranks[j] = h.Rank
			}
		}
		rank, token := int(source[0])/s.Capacity, int(source[0])%s.Capacity
		first := (h.islands.returnRegions[rank]*s.Capacity + token) * c.reduction.returnSlots(s)
		for _, part := range h.partialsOf(c, ranks, false) {
			slot := c.returnSlot(h.area(h.islands.writer(rank), c.layout.rowsAt), first+part.slot)
			var offsets []int64
			var factors []float32
			for i, j := range part.covers {
				factor, entry := float32(1), arrivalIndex*s.TopK+j
				if r.Expanded {
					entry = rows[j]
				}
				if r.Weighs {
					factor = weights[entry]
				}
				if c.reduction.weights {
					c.weightsIn(slot)[j] = tensor.Elements[int32](&r.Results.TopKWeights)[entry]
				}
				if r.Expanded || i == 0 {
					offsets, factors = append(offsets, int64(rows[j]*s.Hidden)), append(factors, factor)
				}
			}
			cpu.SumRows(tensor.Elements[uint16](&r.Results.Values), offsets, factors, reinterpret[uint16](slot)[:s.Hidden])
		}
	}
}

// addPartials adds some partials to the sums, and copies their weights if there is room for them.
func (c *call) addPartials(partials []partial, slotOf func(partial) []byte, sums []float32, weights []int32) {
	for _, part := range partials {
		cpu.AddRow(sums, reinterpret[uint16](slotOf(part)))
		for i := 0; i < len(part.covers) && weights != nil; i++ {
			weights[part.covers[i]] = c.weightsIn(slotOf(part))[part.covers[i]]
		}
	}
}

func (h *cpuPacker) stagePartials(c *call) error {
	h.sendPartials(c)
	return nil
}

func (h *cpuPacker) packPartials(c *call, sendBuffer *tensor.View) error {
	s, messages := c.shape, tensor.Elements[byte](sendBuffer)
	forwardedExpertIDs := tensor.Elements[int32](&c.elasticCombine.Handle.Record)[h.islands.recordOf(s).forwardedExpertIDsAt:]
	sums := make([]float32, s.Hidden)
	for message, returnRegion := range h.islands.messageRegions() {
		for token := range s.Capacity {
			ranks := ranksOf(s, forwardedExpertIDs[(returnRegion*s.Capacity+token)*s.TopK:][:s.TopK])
			for j, rank := range ranks {
				if rank >= 0 && !h.islands.isLocalPeer(rank) {
					ranks[j] = -1
				}
			}
			partials, first := h.partialsOf(c, ranks, false), (message*s.Capacity+token)*c.reduction.messageSlots(s)
			slotOf := func(part partial) []byte {
				return c.returnSlot(h.area(h.Rank, c.layout.rowsAt), (returnRegion*s.Capacity+token)*c.reduction.returnSlots(s)+part.slot)
			}
			for i := 0; i < len(partials) && !c.reduction.byIsland; i++ {
				copy(c.returnSlot(messages, first+partials[i].slot), slotOf(partials[i]))
			}
			if c.reduction.byIsland && partials != nil {
				clear(sums)
				c.addPartials(partials, slotOf, sums, c.weightsIn(c.returnSlot(messages, first)))
				cpu.RoundRow(sums, reinterpret[uint16](c.returnSlot(messages, first)))
			}
		}
	}
	return nil
}

// sumPartials writes NaN for a token that has lost a row, so that it cannot be taken for a result.
func (h *cpuBackend) sumPartials(c *call, agreed bool) {
	s, r := c.shape, c.elasticCombine
	slots, messages := h.delivered(0, c.layout.rowsAt), h.islands.messagesOfRanks()
	if h.islands.count() > 1 {
		slots = tensor.Elements[byte](&c.packed)
	}
	sums, usable := make([]float32, s.Hidden), h.isUsable(agreed)
	for token := range s.Tokens {
		expertIDs, out := rowOf[int64](&r.Handle.ExpertIDs, token, s.TopK), rowOf[byte](&r.Sums.Values, token, 2*s.Hidden)
		weights := optionalRow[int32](&r.Sums.TopKWeights, token, s.TopK)
		if !usable {
			fillWithNaN(out)
			fill(weights, -1)
			continue
		}
		clear(weights)
		startFromBiases(sums, &r.Biases, token)
		c.addPartials(h.partialsOf(c, ranksOf(s, expertIDs), c.reduction.byIsland), func(part partial) []byte {
			return c.returnSlot(slots, (messages[part.rank]*s.Capacity+token)*c.reduction.messageSlots(s)+part.slot)
		}, sums, weights)
		cpu.RoundRow(sums, reinterpret[uint16](out))
		for j, expertID := range expertIDs {
			if !s.isExpertID(expertID) {
				fillWithNaN(out)
				if weights != nil {
					weights[j] = -1
				}
			}
		}
	}
}
