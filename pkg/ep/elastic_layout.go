package ep

import (
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

const (
	partScales    = 16 // the most that one part of an elastic dispatch's slot has
	sourceColumns = 2  // of a row of Handle.Sources, before its expanded rows
	topKBits      = 5  // an elastic call's signature has its top-k less one in these, and its scales above them
)

// slotBytes holds a row, its scales and its top-k weights.
func slotBytes(rowBytes, scaleWords, topK int) int {
	return tensor.Align(rowBytes+4*(scaleWords+topK), alignment)
}

func (r rowSpec) parts() int {
	return max(tensor.CeilDiv(r.rowBytes, 2*partChannels), tensor.CeilDiv(r.scaleWords, partScales))
}

// elasticDispatchLayout places the signals and slots of dispatch.cuh in kernels/elastic.
func (a areas) elasticDispatchLayout(s Shape, rows rowSpec) (layout, needs) {
	l := layout{countsAt: signatureBytes(s.Ranks), rowsAt: a.signalBytes, rowBytes: slotBytes(rows.rowBytes, rows.scaleWords, s.TopK)}
	l.expertsAt = l.countsAt + (s.Experts+2*s.Ranks)*signalBytes
	l.positionsAt = l.expertsAt + s.ExpertRows()*s.TopK*signalBytes
	l.flagsAt = l.positionsAt + s.ExpertRows()*(s.TopK+1)*signalBytes
	return l, needs{l.flagsAt + s.ExpertRows()*rows.parts()*signalBytes, s.ExpertRows() * l.rowBytes}
}

// reduction is what the ranks must agree on about an elastic combine's partial sums.
type reduction struct{ bySlot, byIsland, weights bool }

const (
	weightsBit = 1 << iota // of the format field, in a dispatch too
	bySlotBit
	byIslandBit
)

func bit(is bool, value int32) int32 {
	if is {
		return value
	}
	return 0
}

func (h reduction) format() int32 {
	return bit(h.weights, weightsBit) | bit(h.bySlot, bySlotBit) | bit(h.byIsland, byIslandBit)
}

func reductionOf(format int32) reduction {
	return reduction{bySlot: format&bySlotBit != 0, byIsland: format&byIslandBit != 0, weights: format&weightsBit != 0}
}

// returnSlots is how many a token has.
func (h reduction) returnSlots(s Shape) int {
	if h.bySlot {
		return s.TopK
	}
	return min(s.TopK, s.Ranks)
}

// messageSlots is how many a token has in a message.
func (h reduction) messageSlots(s Shape) int {
	if h.byIsland {
		return 1
	}
	return h.returnSlots(s)
}

func (a areas) elasticCombineLayout(s Shape, h reduction, m *islands) (layout, needs) {
	l := layout{flagsAt: signatureBytes(s.Ranks), rowsAt: a.signalBytes, rowBytes: slotBytes(2*s.Hidden, 0, s.TopK)}
	slots := s.Capacity * h.returnSlots(s)
	return l, needs{l.flagsAt + slots*s.parts()*signalBytes, m.mostReturnRegions() * slots * l.rowBytes}
}

// record has the offsets in words of the arrays in Handle.Record. The experts' ends are at 0.
type record struct{ countsAt, sourceEndsAt, arrivalsAt, dispatchIDAt, forwardedExpertIDsAt, words int }

func (m *islands) recordOf(s Shape) record {
	r := record{countsAt: s.LocalExperts(), sourceEndsAt: 2 * s.LocalExperts(), arrivalsAt: 2*s.LocalExperts() + s.Ranks}
	r.dispatchIDAt, r.forwardedExpertIDsAt = r.arrivalsAt+1, r.arrivalsAt+2
	r.words = r.forwardedExpertIDsAt
	if m.count() > 1 {
		r.words += len(m.forwardedRanks) * s.Capacity * s.TopK
	}
	return r
}

// groups returns each rank's for the ends of Handle.Record, and their number.
func (m *islands) groups(hybrid bool) (groupOf []int, count int) {
	if hybrid {
		return m.forwarders, len(m.localPeers)
	}
	for rank := range m.of {
		groupOf = append(groupOf, rank)
	}
	return groupOf, len(m.of)
}

// forwardedRegions has the return region of each rank that this one forwards for, and 0 for the others.
func (m *islands) forwardedRegions() []int {
	returnRegions := make([]int, len(m.of))
	for _, forwardedRank := range m.forwardedRanks {
		returnRegions[forwardedRank] = m.returnRegions[forwardedRank]
	}
	return returnRegions
}

// messageRegions has the return region that each of a combine's outgoing messages is packed from.
func (m *islands) messageRegions() (returnRegions []int) {
	for _, forwardedRank := range m.forwardedRanks {
		returnRegions = append(returnRegions, m.returnRegions[forwardedRank])
	}
	return returnRegions
}

// messagesOfRanks has, for each rank, the index of its island's message among those that an elastic combine receives.
func (m *islands) messagesOfRanks() []int {
	one := func(int) int { return 1 }
	order, messages := m.starts(m.outward(one, one).send), make([]int, len(m.of))
	for rank, island := range m.of {
		messages[rank] = order[island]
	}
	return messages
}

// Domain says where a rank is among the islands.
type Domain struct{ Islands, LocalPeers, Island, Index int }

// DomainOf is given what Locate returned on each rank.
func DomainOf(rank int, sites []topology.Site) Domain {
	m := mapIslands(rank, topology.Islands(sites))
	return Domain{m.count(), len(m.localPeers), m.of[rank], m.index()}
}
