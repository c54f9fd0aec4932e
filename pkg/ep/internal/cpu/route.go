package cpu

import (
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// CountDestinations works out which ranks each token goes to, and how many go to each rank, expert and island.
func (h *Backend) CountDestinations(c *protocol.Destinations, _ cuda.Stream) error {
	expertIDs, topK := tensor.Elements[int64](&c.TopKIdx), c.TopKIdx.Size(-1)
	inRank, ranks, experts := tensor.Elements[bool](&c.InRank), tensor.Elements[int32](&c.RankCounts), tensor.Elements[int32](&c.ExpertCounts)
	clear(inRank)
	clear(ranks)
	clear(experts)
	islands, lastToken := tensor.Elements[int32](&c.IslandCounts), slices.Repeat([]int{-1}, h.islands.Count())
	clear(islands)
	for i, expertID := range expertIDs {
		if expertID < 0 || expertID >= int64(c.Experts) {
			if expertID != -1 {
				h.faults.BadExpert.Store(uint64(expertID)) // for the dispatch to raise, in step with the peers
			}
			continue
		}
		rank := int(expertID) / (c.Experts / h.Ranks)
		experts[expertID]++
		if visited := &inRank[i/topK*h.Ranks+rank]; !*visited {
			*visited = true
			ranks[rank]++
		}
		if island := h.islands.Of[rank]; islands != nil && lastToken[island] != i/topK {
			lastToken[island] = i / topK
			islands[island]++
		}
	}
	return nil
}

// mostPostedTokens is -1 if a rank has an expert id out of range.
func (h *Backend) mostPostedTokens() (most int) {
	for rank := range h.Ranks {
		posted := h.posted(rank, protocol.TokensField)
		if posted&protocol.BadExpertBit != 0 {
			return -1
		}
		most = max(most, posted>>1)
	}
	return most
}

// expertCountsFor is the twin of expert_count in route.cuh, for all of a rank's experts.
func expertCountsFor(c *protocol.Call, rank int) []int32 {
	if c.Tag != 0 {
		return slices.Repeat([]int32{int32(c.Tag)}, c.Shape.LocalExperts())
	}
	return rowOf[int32](&c.ExpertCounts, rank, c.Shape.LocalExperts())
}

// route numbers this rank's tokens and sends its counts. The sequence that it returns gathers the peers' counts.
func (h *Backend) route(c *protocol.Call, agreed bool) []sequence {
	handle, inRank, words := h.arrays(c), tensor.Elements[bool](&c.InRank), 1+c.Shape.LocalExperts()
	clear(handle.SourceEnds)
	fill(handle.DispatchID, -1)
	numberTokens(handle.Positions, handle.Sent, func(token, rank int) bool { return inRank[token*h.Ranks+rank] })
	h.totals, h.mostTokens, h.tagsAgree = make([]int32, words), -1, agreed
	if !agreed {
		return nil
	}
	h.mostTokens = h.mostPostedTokens()
	for rank := range h.Ranks {
		for i, count := range slices.Concat(handle.Sent[rank:rank+1], expertCountsFor(c, rank)) {
			h.post(h.memory.Ranks[rank][c.Rings.CountsAt:], h.Rank*words+i, int(count))
		}
	}
	counts := h.memory.Ranks[h.Rank][c.Rings.CountsAt:]
	return []sequence{{count: h.Ranks, try: func(sender int) int {
		if h.read(counts, (sender+1)*words-1) < 0 {
			return sender
		}
		for i := range h.totals {
			h.totals[i] += int32(h.read(counts, sender*words+i))
		}
		h.tagsAgree = h.tagsAgree && h.read(counts, sender*words+1) == c.Tag
		h.recordRouted(c, sender, h.totals[0])
		return moved
	}}}
}

// numberTokens numbers the tokens that go to each of some places, and counts them.
func numberTokens(numbers, counts []int32, goes func(token, place int) bool) {
	clear(counts)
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
func (h *Backend) recordRouted(c *protocol.Call, sender int, rows int32) {
	fill(rowOf[int32](&c.Handle.SourceEnds, sender, h.Ranks), rows)
	if sender == h.Ranks-1 {
		fill(tensor.Elements[int32](&c.Handle.DispatchID), h.dispatchIDToStore(c))
	}
}
