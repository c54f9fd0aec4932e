package ep

import (
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

const (
	partScales    = 16 // the most that one part of an elastic dispatch's slot has
	sourceColumns = 2  // of a line of Handle.Sources, before its rows
	topKBits      = 5  // an elastic call announces its top-k less one in these, and its scales above them
)

// slotBytes holds a row, its scales and its top-k weights.
func slotBytes(rowBytes, scaleWords, topK int) int {
	return tensor.Align(rowBytes+4*(scaleWords+topK), alignment)
}

func (r streamed) parts() int {
	return max(tensor.CeilDiv(r.rowBytes, 2*partChannels), tensor.CeilDiv(r.scaleWords, partScales))
}

// cargoLayout places the signals and slots of dispatch.cuh in kernels/elastic.
func (a areas) cargoLayout(s Shape, rows streamed) (layout, needs) {
	l := layout{countsAt: announcementBytes(s.Ranks), rowsAt: a.signalBytes, rowBytes: slotBytes(rows.rowBytes, rows.scaleWords, s.TopK)}
	l.expertsAt = l.countsAt + (s.Experts+2*s.Ranks)*signalBytes
	l.positionsAt = l.expertsAt + s.ExpertRows()*s.TopK*signalBytes
	l.flagsAt = l.positionsAt + s.ExpertRows()*(s.TopK+1)*signalBytes
	return l, needs{l.flagsAt + s.ExpertRows()*rows.parts()*signalBytes, s.ExpertRows() * l.rowBytes}
}

// sharing is what the ranks must agree on about an elastic combine's shares.
type sharing struct{ bySlot, byIsland, weights bool }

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

func (h sharing) format() int32 {
	return bit(h.weights, weightsBit) | bit(h.bySlot, bySlotBit) | bit(h.byIsland, byIslandBit)
}

func sharingOf(format int32) sharing {
	return sharing{bySlot: format&bySlotBit != 0, byIsland: format&byIslandBit != 0, weights: format&weightsBit != 0}
}

// returnSlots is how many a token has.
func (h sharing) returnSlots(s Shape) int {
	if h.bySlot {
		return s.TopK
	}
	return min(s.TopK, s.Ranks)
}

// parcelSlots is how many a token has in a parcel.
func (h sharing) parcelSlots(s Shape) int {
	if h.byIsland {
		return 1
	}
	return h.returnSlots(s)
}

func (a areas) sharesLayout(s Shape, h sharing, m *islands) (layout, needs) {
	l := layout{flagsAt: announcementBytes(s.Ranks), rowsAt: a.signalBytes, rowBytes: slotBytes(2*s.Hidden, 0, s.TopK)}
	slots := s.Capacity * h.returnSlots(s)
	return l, needs{l.flagsAt + slots*s.parts()*signalBytes, m.mostSeats() * slots * l.rowBytes}
}

// record has the offsets in words of the arrays in Handle.Record. The experts' ends are at 0.
type record struct{ countsAt, sourceEndsAt, arrivalsAt, originAt, seatedAt, words int }

func (m *islands) recordOf(s Shape) record {
	r := record{countsAt: s.LocalExperts(), sourceEndsAt: 2 * s.LocalExperts(), arrivalsAt: 2*s.LocalExperts() + s.Ranks}
	r.originAt, r.seatedAt = r.arrivalsAt+1, r.arrivalsAt+2
	if r.words = r.seatedAt; m.count() > 1 {
		r.words += len(m.guests) * s.Capacity * s.TopK
	}
	return r
}

// groups returns each rank's for the ends of Handle.Record, and their number.
func (m *islands) groups(hybrid bool) (groupOf []int, count int) {
	if hybrid {
		return m.relays, len(m.neighbours)
	}
	for rank := range m.of {
		groupOf = append(groupOf, rank)
	}
	return groupOf, len(m.of)
}

// guestSeats has the seat of each rank that this one relays for, and 0 for the others.
func (m *islands) guestSeats() []int {
	seats := make([]int, len(m.of))
	for _, guest := range m.guests {
		seats[guest] = m.seats[guest]
	}
	return seats
}

// parcelSeats has the seat that each of a combine's outgoing parcels is packed from.
func (m *islands) parcelSeats() (seats []int) {
	for _, guest := range m.guests {
		seats = append(seats, m.seats[guest])
	}
	return seats
}

// parcelsOfRanks has, for each rank, the index of its island's parcel among those that an elastic combine receives.
func (m *islands) parcelsOfRanks() []int {
	one := func(int) int { return 1 }
	order, parcels := m.starts(m.outward(one, one).send), make([]int, len(m.of))
	for rank, island := range m.of {
		parcels[rank] = order[island]
	}
	return parcels
}

// Domain says where a rank is among the islands.
type Domain struct{ Islands, Neighbours, Island, Index int }

// DomainOf is given what Locate returned on each rank.
func DomainOf(rank int, sites []topology.Site) Domain {
	m := mapIslands(rank, topology.Islands(sites))
	return Domain{m.count(), len(m.neighbours), m.of[rank], m.index()}
}
