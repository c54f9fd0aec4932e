package protocol

import (
	"cmp"
	"slices"

	"moego/pkg/tensor"
)

// Islands is one rank's map of the group. An island is a set of ranks that can map each other's memory. On every other
// island a rank has a forwarder, which sends and receives for it there. On its own island it is its own forwarder.
type Islands struct {
	Rank           int
	Of             []int // each rank's island
	LocalPeers     []int // the ranks of this island
	Forwarders     []int // for each rank, the index among the local peers of its forwarder here
	ReturnRegions  []int // for each rank, its region in that forwarder's memory; 0 is the forwarder's own
	ForwardedRanks []int // those that this rank forwards for, itself included; none on one island
	OwnForwarders  []int // this rank's forwarder on each island

	// IsDirect marks the map that Direct returns. Its ForwardedRanks and OwnForwarders are both the ranks of the other islands.
	IsDirect bool
}

// MapIslands is given each rank's island.
func MapIslands(rank int, of []int) *Islands {
	members := make([][]int, slices.Max(of)+1)
	for member, island := range of {
		members[island] = append(members[island], member)
	}
	m := &Islands{Rank: rank, Of: of, LocalPeers: members[of[rank]], Forwarders: forwardersOn(of[rank], members)}
	for island := range members {
		m.OwnForwarders = append(m.OwnForwarders, members[island][forwardersOn(island, members)[rank]])
	}
	m.ReturnRegions = make([]int, len(of))
	taken := make([]int, len(m.LocalPeers))
	for forwardedRank, forwarder := range m.Forwarders {
		if of[forwardedRank] != of[rank] {
			taken[forwarder]++
			m.ReturnRegions[forwardedRank] = taken[forwarder]
		}
		if m.LocalPeers[forwarder] == rank && len(members) > 1 {
			m.ForwardedRanks = append(m.ForwardedRanks, forwardedRank)
		}
	}
	return m
}

// Direct is the map in which no rank depends on a third: each gets the messages of all other islands' ranks itself, and
// passes them on to nobody. Their partials wait in the call's staging, so they need no return regions.
func (m *Islands) Direct() *Islands {
	direct := &Islands{
		Rank: m.Rank, Of: m.Of, LocalPeers: m.LocalPeers, IsDirect: true,
		Forwarders: slices.Clone(m.Forwarders), ReturnRegions: make([]int, len(m.Of)),
	}
	for rank := range m.Of {
		if !m.IsLocalPeer(rank) {
			direct.Forwarders[rank], direct.ForwardedRanks = m.Index(), append(direct.ForwardedRanks, rank)
		}
	}
	direct.OwnForwarders = direct.ForwardedRanks
	return direct
}

// ForSlots is the map of a buffer's calls through Slots. If they may mask ranks, it is Direct, since the ranks behind a
// forwarder that died would be cut off too.
func (m *Islands) ForSlots(config *Config) *Islands {
	if config.Shrinks && m.Count() > 1 {
		return m.Direct()
	}
	return m
}

// forwardersOn spreads the other islands' ranks evenly over this one's. Between islands of one size, a rank's forwarder
// has its own index, which keeps their traffic on one rail of the network.
func forwardersOn(island int, members [][]int) []int {
	order := slices.Concat(members[island], slices.Concat(members[:island]...), slices.Concat(members[island+1:]...))
	forwarders := make([]int, len(order))
	for i, rank := range order {
		forwarders[rank] = i % len(members[island])
	}
	return forwarders
}

// Count is the number of islands.
func (m *Islands) Count() int { return slices.Max(m.Of) + 1 }

// Index is this rank's among its local peers.
func (m *Islands) Index() int { return m.Forwarders[m.Rank] }

// Writer is the local peer that writes a sender's signals here.
func (m *Islands) Writer(sender int) int { return m.LocalPeers[m.Forwarders[sender]] }

// IsLocalPeer says whether a rank is on this island.
func (m *Islands) IsLocalPeer(rank int) bool { return m.Of[rank] == m.Of[m.Rank] }

// MostReturnRegions is the most that a local peer has.
func (m *Islands) MostReturnRegions() int { return slices.Max(m.ReturnRegions) + 1 }

// Growth is how many times num_rdma_bytes each local peer allocates, so that what is enough for one rank's return slots
// is enough for all its return regions. A size hint already has room for a row from each rank, if that is more. A top-k
// of 0 stands for any.
func (m *Islands) Growth(topK int) int {
	topK = cmp.Or(topK, MaxTopK)
	return tensor.CeilDiv(m.MostReturnRegions()*topK, max(len(m.Of), topK))
}

// Receivers are the ranks that this one writes a sender's tokens to.
func (m *Islands) Receivers(sender int) []int {
	if m.IsDirect && sender != m.Rank {
		return []int{m.Rank}
	}
	return m.LocalPeers
}

// IsStaged says that the partials for a rank go to the call's staging, and not to a return region.
func (m *Islands) IsStaged(rank int) bool { return m.IsDirect && !m.IsLocalPeer(rank) }

// MessageOf has, for each rank, the index of the message that has its partials, among those that a combine can receive.
// Local peers have that of this rank's own message, whether or not there is one.
func (m *Islands) MessageOf() []int {
	senders, messages := slices.Sorted(slices.Values(m.OwnForwarders)), make([]int, len(m.Of))
	for rank, island := range m.Of {
		switch {
		case !m.IsDirect:
			messages[rank] = slices.Index(senders, m.OwnForwarders[island])
		case m.IsLocalPeer(rank):
			messages[rank] = len(senders)
		default:
			messages[rank] = slices.Index(senders, rank)
		}
	}
	return messages
}

// Groups is the number of a handle's SourceEnds.
func (m *Islands) Groups(hybrid bool) int {
	if hybrid {
		return len(m.LocalPeers)
	}
	return len(m.Of)
}

// Total is the sum of some values.
func Total(values []int) (sum int) {
	for _, value := range values {
		sum += value
	}
	return sum
}
