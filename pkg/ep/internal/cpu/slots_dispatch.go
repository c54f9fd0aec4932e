package cpu

import (
	"slices"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// badExpertSignal stands for an id out of range, so that every rank sees it and fails the same call.
const badExpertSignal = 0xFFFF

func (h *Backend) checkExpertIDs(c *protocol.Call) (valid bool) {
	expertIDs := tensor.Elements[int64](&c.In.TopKIdx)
	bad := slices.IndexFunc(expertIDs, func(expertID int64) bool { return !c.Shape.IsExpertID(expertID) })
	if bad >= 0 {
		h.faults.BadExpert.Store(uint64(expertIDs[bad]))
	}
	return bad < 0
}

// keepExpertIDs checks them, and copies them to the handle.
func (h *Backend) keepExpertIDs(c *protocol.Call) {
	h.checkExpertIDs(c)
	if !c.Repeats {
		copy(h.arrays(c).ExpertIDs, tensor.Elements[int32](&c.In.TopKIdx))
	}
}

func (h *Backend) sendTokens(c *protocol.Call) {
	h.keepExpertIDs(c)
	s, slot := c.Shape, make([]byte, c.Slots.SlotBytes)
	for token := range s.Tokens {
		packToken(c, token, slot)
		h.sendToken(c, h.Rank*s.Capacity+token, rowOf[int64](&c.In.TopKIdx, token, s.TopK), slot)
	}
}

// sendToken fills in a slot on the ranks that this one writes its sender's tokens to.
func (h *Backend) sendToken(c *protocol.Call, slot int, expertIDs []int64, row []byte) {
	s, l := c.Shape, c.Slots
	for _, rank := range h.slotIslands.Receivers(slot / s.Capacity) {
		if h.ignores(rank) {
			continue
		}
		for j, expertID := range expertIDs {
			signal := badExpertSignal
			if s.IsExpertID(expertID) {
				signal = int(expertID + 1)
			}
			h.post(h.area(rank, l.ExpertsAt), slot*s.TopK+j, signal)
		}
		if slices.ContainsFunc(expertIDs, func(expertID int64) bool { return s.RankOf(expertID) == rank }) {
			copy(h.area(rank, l.RowsAt+slot*l.SlotBytes), row)
		}
	}
}

// arrival is a token that has come to this rank.
type arrival struct {
	sender, token int
	experts       []int32 // of each top-k slot among this rank's, or -1 if it has no row here
}

// count is the twin of Count in counting.cuh.
type count struct {
	arrivals   []arrival
	rows       []int32 // of each local expert
	mostTokens int
	hasBadID   bool
	delivers   bool
}

// countArrivals also fills in the handle's ForwardedExpertIDs.
func (h *Backend) countArrivals(c *protocol.Call, agreed bool) count {
	s, forwardedIDs := c.Shape, h.arrays(c).ForwardedExpertIDs
	if c.Repeats {
		forwardedIDs = nil
	}
	fill(forwardedIDs, -1)
	found := count{rows: make([]int32, s.LocalExperts()), delivers: agreed}
	for sender := 0; agreed && sender < s.Ranks; sender++ {
		tokens, forwarded := h.posted(sender, protocol.TokensField), slices.Index(h.slotIslands.ForwardedRanks, sender)
		found.mostTokens = max(found.mostTokens, tokens)
		for token := 0; token < tokens && !h.masks(sender); token++ {
			experts := make([]int32, s.TopK)
			for j := range experts {
				experts[j] = int32(h.read(h.delivered(sender, c.Slots.ExpertsAt), (sender*s.Capacity+token)*s.TopK+j) - 1)
				if experts[j] == badExpertSignal-1 {
					h.faults.BadExpertRank.Store(uint64(sender + 1))
					experts[j], found.hasBadID = -1, true
				}
			}
			if forwardedIDs != nil && forwarded >= 0 {
				copy(forwardedIDs[(forwarded*s.Capacity+token)*s.TopK:], experts)
			}
			found.add(c, arrival{sender, token, experts}, h.Rank)
		}
	}
	return found
}

// add takes a token with the ids of all its experts, and keeps it if some are this rank's.
func (n *count) add(c *protocol.Call, token arrival, rank int) {
	for j, expert := range token.experts {
		local := expert - int32(rank*len(n.rows))
		token.experts[j] = -1
		hasRowAlready := c.IsPadded() && slices.Contains(token.experts[:j], local)
		if c.Shape.RankOf(int64(expert)) == rank && !hasRowAlready {
			token.experts[j] = local
			n.rows[local]++
		}
	}
	if slices.Max(token.experts) >= 0 {
		n.arrivals = append(n.arrivals, token)
	}
}

// firstRows has each expert's, and then the end of the last one's room.
func (n *count) firstRows(c *protocol.Call) []int {
	firsts := make([]int, len(n.rows)+1)
	for expert, rows := range n.rows {
		firsts[expert+1] = firsts[expert] + tensor.Align(int(rows), c.Handle.Alignment)
		if c.IsPadded() {
			firsts[expert+1] = firsts[expert] + c.Room
		}
	}
	return firsts
}

// receiveTokens is the second half of dispatch_through_slots.
func (h *Backend) receiveTokens(c *protocol.Call, agreed bool) {
	found := h.countArrivals(c, agreed)
	rows := len(found.arrivals)
	if c.IsExpanded() {
		rows = found.firstRows(c)[len(found.rows)]
	}
	if !c.IsPadded() && !c.OnlyCounts() && (rows > c.Room || len(found.arrivals) > c.Handle.Arrivals) {
		h.faults.PackedOverflow.Store(uint64(rows)<<32 | uint64(c.Room))
		found = count{rows: make([]int32, len(found.rows))}
	}
	if !c.Continues {
		h.describe(c, &found)
	}
	if !c.OnlyCounts() {
		h.placeTokens(c, &found)
	}
}

func (h *Backend) describe(c *protocol.Call, found *count) {
	h.totals, h.mostTokens = slices.Concat([]int32{int32(len(found.arrivals))}, found.rows), found.mostTokens
	if !found.delivers || found.hasBadID {
		h.totals[0] = -1
	}
	cumulative := tensor.Elements[int32](&c.CumulativeCounts)
	for expert := range cumulative {
		cumulative[expert] += found.rows[expert]
	}
	if c.Repeats {
		return
	}
	handle := h.arrays(c)
	copy(handle.Counts, found.rows)
	handle.Arrivals[0], handle.MostTokens[0] = int32(len(found.arrivals)), int32(found.mostTokens)
	handle.DispatchID[0] = protocol.InvalidDispatchID
	if found.delivers {
		handle.DispatchID[0] = h.dispatchIDToStore(c)
	}
	if c.IsPadded() {
		found.describeRuns(reinterpret[int64](handle.Runs), h.Ranks)
		return
	}
	firsts := found.firstRows(c)
	for expert, rows := range found.rows {
		handle.Ends[expert] = int32(firsts[expert+1])
		if c.IsExpanded() {
			handle.Ends[expert] = int32(firsts[expert]) + rows
		}
	}
	ends := handle.SourceEnds[:h.islands.Groups(c.Hybrid)]
	clear(ends)
	for _, token := range found.arrivals {
		group := token.sender
		if c.Hybrid {
			group = h.islands.Forwarders[group]
		}
		for ; group < len(ends); group++ {
			ends[group]++
		}
	}
}

func (n *count) describeRuns(runs []int64, ranks int) {
	clear(runs)
	for _, token := range n.arrivals {
		for _, expert := range token.experts {
			if expert >= 0 {
				runs[int(expert)*ranks+token.sender]++
			}
		}
	}
	for expertRuns := range slices.Chunk(runs, ranks) {
		first := int64(0)
		for sender, rows := range expertRuns {
			expertRuns[sender] |= first << 32
			first += rows
		}
	}
}

func (h *Backend) placeTokens(c *protocol.Call, found *count) {
	s, out, handle, next := c.Shape, &c.Out, h.arrays(c), found.firstRows(c)
	if !c.Repeats {
		fill(handle.Routes, -1)
	}
	if !c.IsExpanded() {
		fill(tensor.Elements[int64](&out.TopKIdx), -1)
		clear(tensor.Elements[int32](&out.TopKWeights))
	}
	for index, token := range found.arrivals {
		sourceSlot := token.sender*s.Capacity + token.token
		slot, route := h.delivered(token.sender, c.Slots.RowsAt+sourceSlot*c.Slots.SlotBytes), []int32{int32(sourceSlot), int32(token.sender)}
		for j, expert := range token.experts {
			row := -1
			if expert >= 0 {
				row = next[expert]
				next[expert]++
			}
			route = append(route, int32(row))
			switch {
			case !c.IsExpanded():
				rowOf[int64](&out.TopKIdx, index, s.TopK)[j] = int64(expert)
			case expert < 0:
			case c.IsPadded():
				placeRow(c, slot, int(expert), row%c.Room)
				handle.SourceTokens[row] = int32(token.token)
			default:
				placeRow(c, slot, 0, row)
				copy(rowOf[int32](&out.TopKWeights, row, 1), wordsAfterScales(c, slot)[j:])
			}
		}
		if !c.IsExpanded() {
			placeRow(c, slot, 0, index)
			copy(rowOf[int32](&out.TopKWeights, index, s.TopK), wordsAfterScales(c, slot))
		}
		if !c.Repeats {
			copy(handle.Routes[index*len(route):], route)
		}
	}
	fillUnusedRows(c, next[:len(found.rows)], found.delivers)
}

func fillUnusedRows(c *protocol.Call, ends []int, delivers bool) {
	filler := make([]byte, c.Slots.SlotBytes)
	for _, end := range ends {
		for row := end; c.IsExpanded() && c.ZeroesGaps && row%c.Handle.Alignment != 0; row++ {
			placeRow(c, filler, 0, row)
			clear(rowOf[int32](&c.Out.TopKWeights, row, 1))
		}
	}
	if c.Repeats && !delivers { // its handle still counts the rows
		fillWithNaN(filler)
		for row := range c.Room {
			placeRow(c, filler, 0, row)
		}
	}
}
