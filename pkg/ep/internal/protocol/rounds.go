package protocol

import (
	"slices"

	"moego/pkg/tensor"
)

// Across islands a call through Rings moves its rows in rounds, so that the network carries those of one round while the
// rings stream those of another. This island's own rows are a round that needs no network, which a dispatch takes first
// and a combine last.

const (
	// MaxRounds bounds the transfers of a call, each of which costs the host some time.
	MaxRounds = 4
	// FewestLargeTokens makes a call large, if any rank has so many. Otherwise all the other islands are one round.
	FewestLargeTokens = 512
)

// Round is a range of the call's sources, in the order of SourceOrder, and of the tokens that this rank forwards for them.
type Round struct {
	FirstSource, EndSource int
	FirstToken, EndToken   int
	Transfer               Transfer // is empty for this island's own rows
}

// Compacted is what a call through Rings moves between islands, and where that lies in its staging. compacted.cuh
// describes its slots.
type Compacted struct {
	IsLarge      bool
	Rounds       []Round
	IslandStarts []int // the first slot of this rank's tokens for each island
	ForwardedAt  int   // the bytes before the slots of the tokens that it forwards, which are in the order of the rounds
	Forwarded    int   // the number of those
	OwnTokens    int   // and of those that are its own
	PositionsAt  int   // of a combine's, whose order is not that of the handle's
	Bytes        int
}

// roundOf is that of the rows that go from one island to another, or come back.
func roundOf(from, to, islands int, operation Operation, isLarge bool) int {
	transfers, distance := 1, (to-from+islands)%islands
	if isLarge {
		transfers = min(islands-1, MaxRounds-1)
	}
	round := tensor.CeilDiv(distance*transfers, max(1, islands-1))
	if operation == Combine {
		return (round + transfers) % (transfers + 1)
	}
	return round
}

// SourceOrder lists the ranks in the order in which this island's rings take their rows: by round, and then by rank.
func (m *Islands) SourceOrder(operation Operation, isLarge bool) []int {
	islands := m.Count()
	round := func(source int) int { return roundOf(m.Of[source], m.Of[m.Rank], islands, operation, isLarge) }
	order := RanksWhere(func(rank int) bool { return rank < len(m.Of) })
	slices.SortStableFunc(order, func(a, b int) int { return round(a) - round(b) })
	return order
}

// CompactedOf lays out a call's staging from its headers. All the calls with one handle have the same rounds.
func CompactedOf(c *Call, m *Islands, h *Headers) Compacted {
	islands, own, slotBytes := m.Count(), m.Of[m.Rank], c.CompactedSlotBytes()
	l := Compacted{IsLarge: slices.Max(h.Tokens()) >= FewestLargeTokens, IslandStarts: make([]int, islands)}
	l.Rounds = make([]Round, 2)
	if l.IsLarge {
		l.Rounds = make([]Round, min(islands, MaxRounds))
	}

	// This rank's tokens for the other islands.
	slots, forwarders := 0, slices.Sorted(slices.Values(m.OwnForwarders))
	for round := range l.Rounds {
		t := Transfer{Send: make([]int, len(m.Of)), Receive: make([]int, len(m.Of)), SendAt: slots * slotBytes}
		for _, forwarder := range forwarders {
			if island := m.Of[forwarder]; island != own && roundOf(own, island, islands, c.Operation, l.IsLarge) == round {
				tokens := int(h.To(forwarder)[IslandRowsWord])
				l.IslandStarts[island], t.Send[forwarder] = slots, tokens*slotBytes
				slots += tokens
			}
		}
		l.Rounds[round].Transfer = t
	}

	// Those that it forwards. Its own for this island are compacted straight into their place among them.
	l.ForwardedAt = slots * slotBytes
	for turn, source := range m.SourceOrder(c.Operation, l.IsLarge) {
		r := &l.Rounds[roundOf(m.Of[source], own, islands, c.Operation, l.IsLarge)]
		if r.EndSource == 0 {
			r.FirstSource, r.FirstToken, r.Transfer.ReceiveAt = turn, l.Forwarded, l.ForwardedAt+l.Forwarded*slotBytes
		}
		switch tokens := int(h.From(source)[IslandRowsWord]); {
		case source == m.Rank:
			l.IslandStarts[own], l.OwnTokens = slots+l.Forwarded, tokens
			l.Forwarded += tokens
		case m.Writer(source) == m.Rank:
			r.Transfer.Receive[source] = tokens * slotBytes
			l.Forwarded += tokens
		}
		r.EndSource, r.EndToken = turn+1, l.Forwarded
	}

	l.PositionsAt = l.ForwardedAt + l.Forwarded*slotBytes
	l.Bytes = l.PositionsAt
	if c.Operation == Combine {
		l.Bytes += 4 * l.Forwarded * len(m.LocalPeers)
		for round := range l.Rounds {
			l.Rounds[round].Transfer = l.Rounds[round].Transfer.Reversed()
		}
	}
	return l
}
