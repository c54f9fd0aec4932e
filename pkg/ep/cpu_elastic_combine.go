package ep

import (
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// share is some of a token's top-k slots, whose rows come back as one. It is the twin of Share in kernels/elastic.
type share struct {
	key, rank int
	slot      int   // among the token's return slots
	covers    []int // the top-k slots
}

// sharesOf takes the rank of each top-k slot, or -1, and returns their shares in the order of a sum.
func (h *cpuBackend) sharesOf(c *call, ranks []int, byIsland bool) (shares []share) {
	for j, rank := range ranks {
		if rank < 0 {
			continue
		}
		next := share{key: rank, rank: rank, slot: rank}
		if c.sharing.bySlot {
			next.key = j
		}
		if c.sharing.returnSlots(c.shape) == len(ranks) {
			next.slot = j
		}
		if byIsland {
			next.key, next.slot = h.islands.of[rank], 0
		}
		if i := slices.IndexFunc(shares, func(earlier share) bool { return earlier.key == next.key }); i >= 0 {
			next.covers = shares[i].covers
			shares = slices.Delete(shares, i, i+1)
		}
		next.covers = append(next.covers, j)
		shares = append(shares, next)
	}
	if c.shares.ByRank {
		slices.SortFunc(shares, func(a, b share) int { return a.key - b.key })
	}
	return shares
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

func (h *cpuBackend) sendShares(c *call) {
	s, r := c.shape, c.shares
	arrivals := int(tensor.Elements[int32](&r.Handle.Record)[h.islands.recordOf(s).arrivalsAt])
	weights, ranks, rows := tensor.Elements[float32](&r.Results.TopKWeights), make([]int, s.TopK), make([]int, s.TopK)
	for line := range min(arrivals, r.Handle.Sources.Size(-2)) {
		source := rowOf[int32](&r.Handle.Sources, line, sourceColumns+s.TopK)
		if source[0] < 0 || int(source[0]) >= s.ExpertRows() {
			continue
		}
		for j, row := range source[sourceColumns:] {
			if ranks[j], rows[j] = -1, line; r.Expanded {
				rows[j] = int(row)
			}
			if row >= 0 && rows[j] < r.Results.Values.Size(-2) {
				ranks[j] = h.Rank
			}
		}
		rank, token := int(source[0])/s.Capacity, int(source[0])%s.Capacity
		first := (h.islands.seats[rank]*s.Capacity + token) * c.sharing.returnSlots(s)
		for _, part := range h.sharesOf(c, ranks, false) {
			slot := c.returnSlot(h.area(h.islands.writer(rank), c.layout.rowsAt), first+part.slot)
			var offsets []int64
			var factors []float32
			for i, j := range part.covers {
				factor, entry := float32(1), line*s.TopK+j
				if r.Expanded {
					entry = rows[j]
				}
				if r.Weighs {
					factor = weights[entry]
				}
				if c.sharing.weights {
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

// addShares adds some shares to the sums, and copies their weights if there is room for them.
func (c *call) addShares(shares []share, slotOf func(share) []byte, sums []float32, weights []int32) {
	for _, part := range shares {
		cpu.AddRow(sums, reinterpret[uint16](slotOf(part)))
		for i := 0; i < len(part.covers) && weights != nil; i++ {
			weights[part.covers[i]] = c.weightsIn(slotOf(part))[part.covers[i]]
		}
	}
}

func (h *cpuPacker) seatShares(c *call) error {
	h.sendShares(c)
	return nil
}

func (h *cpuPacker) packShares(c *call, outbox *tensor.View) error {
	s, parcels := c.shape, tensor.Elements[byte](outbox)
	seated := tensor.Elements[int32](&c.shares.Handle.Record)[h.islands.recordOf(s).seatedAt:]
	sums := make([]float32, s.Hidden)
	for parcel, seat := range h.islands.parcelSeats() {
		for token := range s.Capacity {
			ranks := ranksOf(s, seated[(seat*s.Capacity+token)*s.TopK:][:s.TopK])
			for j, rank := range ranks {
				if rank >= 0 && !h.islands.isNeighbour(rank) {
					ranks[j] = -1
				}
			}
			shares, first := h.sharesOf(c, ranks, false), (parcel*s.Capacity+token)*c.sharing.parcelSlots(s)
			slotOf := func(part share) []byte {
				return c.returnSlot(h.area(h.Rank, c.layout.rowsAt), (seat*s.Capacity+token)*c.sharing.returnSlots(s)+part.slot)
			}
			for i := 0; i < len(shares) && !c.sharing.byIsland; i++ {
				copy(c.returnSlot(parcels, first+shares[i].slot), slotOf(shares[i]))
			}
			if c.sharing.byIsland && shares != nil {
				clear(sums)
				c.addShares(shares, slotOf, sums, c.weightsIn(c.returnSlot(parcels, first)))
				cpu.RoundRow(sums, reinterpret[uint16](c.returnSlot(parcels, first)))
			}
		}
	}
	return nil
}

// sumShares writes NaN for a token that has lost a row, so that it cannot be taken for a result.
func (h *cpuBackend) sumShares(c *call, agreed bool) {
	s, r := c.shape, c.shares
	slots, parcels := h.delivered(0, c.layout.rowsAt), h.islands.parcelsOfRanks()
	if h.islands.count() > 1 {
		slots = tensor.Elements[byte](&c.packed)
	}
	sums, usable := make([]float32, s.Hidden), h.isUsable(agreed)
	for token := range s.Tokens {
		choices, out := rowOf[int64](&r.Handle.Choices, token, s.TopK), rowOf[byte](&r.Sums.Values, token, 2*s.Hidden)
		weights := optionalRow[int32](&r.Sums.TopKWeights, token, s.TopK)
		if !usable {
			spoil(out)
			fill(weights, -1)
			continue
		}
		clear(weights)
		startFromBiases(sums, &r.Biases, token)
		c.addShares(h.sharesOf(c, ranksOf(s, choices), c.sharing.byIsland), func(part share) []byte {
			return c.returnSlot(slots, (parcels[part.rank]*s.Capacity+token)*c.sharing.parcelSlots(s)+part.slot)
		}, sums, weights)
		cpu.RoundRow(sums, reinterpret[uint16](out))
		for j, choice := range choices {
			if !s.isChoice(choice) {
				spoil(out)
				if weights != nil {
					weights[j] = -1
				}
			}
		}
	}
}
