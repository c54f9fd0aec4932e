package ep

import (
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

func (h *cpuBackend) countChoices(c *Choices, _ cuda.Stream) error {
	choices, topK := tensor.Elements[int64](&c.TopKIdx), c.TopKIdx.Size(-1)
	inRank, ranks, experts := tensor.Elements[bool](&c.InRank), tensor.Elements[int32](&c.RankCounts), tensor.Elements[int32](&c.ExpertCounts)
	clear(inRank)
	clear(ranks)
	clear(experts)
	for i, choice := range choices {
		if choice < 0 || choice >= int64(c.Experts) {
			if choice != -1 {
				h.record.badExpert.Store(uint64(choice)) // for the dispatch to raise, in step with the peers
			}
			continue
		}
		rank := int(choice) / (c.Experts / h.Ranks)
		experts[choice]++
		if visited := &inRank[i/topK*h.Ranks+rank]; !*visited {
			*visited = true
			ranks[rank]++
		}
	}
	return nil
}

func (h *cpuBackend) totals(*call) ([]int32, error) { return h.routed, nil }

// routeSteps numbers this rank's tokens and sends its counts. The step that it returns gathers the peers' counts.
func (h *cpuBackend) routeSteps(c *call, agreed bool) []step {
	s, words := &c.scatter, 1+c.shape.LocalExperts()
	inRank, positions := tensor.Elements[bool](&s.InRank), tensor.Elements[int32](&s.Routing.Positions)
	sent, ends, origin := tensor.Elements[int32](&s.Sent), tensor.Elements[int32](&s.Routing.Ends), tensor.Elements[int32](&s.Routing.Origin)
	clear(sent)
	clear(ends)
	copy(origin, slices.Repeat([]int32{-1}, h.Ranks))
	h.routed = make([]int32, words)
	for i, goes := range inRank {
		if positions[i] = -1; goes && agreed {
			positions[i] = sent[i%h.Ranks]
			sent[i%h.Ranks]++
		}
	}
	if !agreed {
		return nil
	}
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
		copy(ends[sender*h.Ranks:], slices.Repeat(h.routed[:1], h.Ranks))
		if sender == h.Ranks-1 {
			copy(origin, slices.Repeat([]int32{int32(uint16(h.streamNumber) + c.rows.salt)}, h.Ranks))
		}
		return moved
	}}}
}
