package ep

import (
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

func (h *cpuBackend) countDestinations(c *Destinations, _ cuda.Stream) error {
	expertIDs, topK := tensor.Elements[int64](&c.TopKIdx), c.TopKIdx.Size(-1)
	inRank, ranks, experts := tensor.Elements[bool](&c.InRank), tensor.Elements[int32](&c.RankCounts), tensor.Elements[int32](&c.ExpertCounts)
	clear(inRank)
	clear(ranks)
	clear(experts)
	islands, lastToken := tensor.Elements[int32](&c.IslandCounts), slices.Repeat([]int{-1}, h.islands.count())
	clear(islands)
	for i, expertID := range expertIDs {
		if expertID < 0 || expertID >= int64(c.Experts) {
			if expertID != -1 {
				h.record.badExpert.Store(uint64(expertID)) // for the dispatch to raise, in step with the peers
			}
			continue
		}
		rank := int(expertID) / (c.Experts / h.Ranks)
		experts[expertID]++
		if visited := &inRank[i/topK*h.Ranks+rank]; !*visited {
			*visited = true
			ranks[rank]++
		}
		if island := h.islands.of[rank]; islands != nil && lastToken[island] != i/topK {
			lastToken[island] = i / topK
			islands[island]++
		}
	}
	return nil
}

func (h *cpuBackend) totals(*call) ([]int32, error) { return h.routed, nil }

func (h *cpuBackend) mostTokens() int { return h.mostRouted }

// mostPostedTokens is -1 if a rank has an expert id out of range.
func (h *cpuBackend) mostPostedTokens() (most int) {
	for rank := range h.Ranks {
		posted := h.posted(rank, tokensField)
		if posted&badExpertBit != 0 {
			return -1
		}
		most = max(most, posted>>1)
	}
	return most
}

// routeSteps numbers this rank's tokens and sends its counts. The step that it returns gathers the peers' counts.
func (h *cpuBackend) routeSteps(c *call, agreed bool) []step {
	s, words := &c.normalDispatch, 1+c.shape.LocalExperts()
	inRank, sent := tensor.Elements[bool](&s.InRank), tensor.Elements[int32](&s.Sent)
	clear(tensor.Elements[int32](&s.Routing.Ends))
	fillWithNaN(tensor.Elements[byte](&s.Routing.DispatchID))
	h.routed = make([]int32, words)
	numberTokens(&s.Routing.Positions, sent, func(token, rank int) bool { return inRank[token*h.Ranks+rank] })
	h.mostRouted = -1
	if !agreed {
		return nil
	}
	h.mostRouted = h.mostPostedTokens()
	for rank := range h.Ranks {
		counts := tensor.Elements[int32](&s.ExpertCounts)[rank*(words-1):][:words-1]
		for i, count := range slices.Concat(sent[rank:rank+1], counts) {
			h.postWide(rank, c.rows.rings.countsAt, h.Rank*words+i, int(count))
		}
	}
	return []step{{count: h.Ranks, try: func(sender int) int {
		if h.readWide(c.rows.rings.countsAt, (sender+1)*words-1) < 0 {
			return sender
		}
		for i := range h.routed {
			h.routed[i] += int32(h.readWide(c.rows.rings.countsAt, sender*words+i))
		}
		h.recordRouted(c, sender, h.routed[0])
		return moved
	}}}
}

// numberTokens numbers the tokens that go to each of some places, and counts them.
func numberTokens(positions *tensor.View, counts []int32, goes func(token, place int) bool) {
	clear(counts)
	numbers := tensor.Elements[int32](positions)
	for i := range numbers {
		place := i % len(counts)
		numbers[i] = -1
		if goes(i/len(counts), place) {
			numbers[i] = counts[place]
			counts[place]++
		}
	}
}

// recordRouted notes the rows that come from the ranks up to one. The last completes the routing.
func (h *cpuBackend) recordRouted(c *call, sender int, rows int32) {
	routing := &c.normalDispatch.Routing
	copy(rowOf[int32](&routing.Ends, sender, h.Ranks), slices.Repeat([]int32{rows}, h.Ranks))
	if sender == h.Ranks-1 {
		copy(tensor.Elements[int32](&routing.DispatchID), slices.Repeat([]int32{h.dispatchIDToStore(h.streamNumber + uint64(c.rows.nonce))}, h.Ranks))
	}
}
