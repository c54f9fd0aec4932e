package ep

import (
	"cmp"
	"slices"

	"moego/pkg/tensor"
)

// islands is one rank's map of the group. An island is a set of ranks that can map each other's memory. On every other
// island a rank has a forwarder, which sends and receives for it there. On its own island it is its own forwarder.
type islands struct {
	rank           int
	of             []int // each rank's island
	localPeers     []int // the ranks of this island
	forwarders     []int // for each rank, the index among the local peers of its forwarder here
	returnRegions  []int // for each rank, its region in that forwarder's memory; 0 is the forwarder's own
	forwardedRanks []int // those that this rank forwards for, itself included
	ownForwarders  []int // this rank's forwarder on each island
}

func mapIslands(rank int, of []int) *islands {
	members := make([][]int, slices.Max(of)+1)
	for member, island := range of {
		members[island] = append(members[island], member)
	}
	m := &islands{rank: rank, of: of, localPeers: members[of[rank]], forwarders: forwardersOn(of[rank], members)}
	for island := range members {
		m.ownForwarders = append(m.ownForwarders, members[island][forwardersOn(island, members)[rank]])
	}
	m.returnRegions = make([]int, len(of))
	taken := make([]int, len(m.localPeers))
	for forwardedRank, forwarder := range m.forwarders {
		if of[forwardedRank] != of[rank] {
			taken[forwarder]++
			m.returnRegions[forwardedRank] = taken[forwarder]
		}
		if m.localPeers[forwarder] == rank {
			m.forwardedRanks = append(m.forwardedRanks, forwardedRank)
		}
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

func (m *islands) count() int { return len(m.ownForwarders) }

// index is this rank's among its local peers.
func (m *islands) index() int { return m.forwarders[m.rank] }

// writer is the local peer that writes a sender's signals here.
func (m *islands) writer(sender int) int { return m.localPeers[m.forwarders[sender]] }

func (m *islands) isLocalPeer(rank int) bool { return m.of[rank] == m.of[m.rank] }

func (m *islands) mostReturnRegions() int { return slices.Max(m.returnRegions) + 1 }

// growth is how many times num_rdma_bytes each local peer allocates, so that what is enough for one rank's return slots
// is enough for all its return regions. A size hint already has room for a row from each rank, if that is more. A top-k
// of 0 stands for any.
func (m *islands) growth(topK int) int {
	topK = cmp.Or(topK, MaxTopK)
	return tensor.CeilDiv(m.mostReturnRegions()*topK, max(len(m.of), topK))
}

// transfer has the bytes that go to each rank and come from each. They lie in that order, with no gaps.
type transfer struct{ send, receive []int }

// outward goes from each rank to its forwarders.
func (m *islands) outward(toForwarder, fromForwardedRank func(rank int) int) transfer {
	t := transfer{make([]int, len(m.of)), make([]int, len(m.of))}
	for _, forwarder := range m.ownForwarders {
		t.send[forwarder] = toForwarder(forwarder)
	}
	for _, forwardedRank := range m.forwardedRanks {
		t.receive[forwardedRank] = fromForwardedRank(forwardedRank)
	}
	return t
}

func (t transfer) reversed() transfer { return transfer{t.receive, t.send} }

// starts is where each island's share begins, given the size of the share of each rank.
func (m *islands) starts(sizes []int) []int {
	starts := make([]int, m.count())
	for island, forwarder := range m.ownForwarders {
		starts[island] = total(sizes[:forwarder])
	}
	return starts
}

// returningMessages is the index of each island's message among those that a low-latency combine receives, or -1 for
// this island.
func (m *islands) returningMessages() []int {
	messages := make([]int, len(m.of))
	for _, forwarder := range m.ownForwarders {
		messages[forwarder] = 1
	}
	messages[m.rank] = 0
	order := m.starts(messages)
	order[m.of[m.rank]] = -1
	return order
}

func total(values []int) (sum int) {
	for _, value := range values {
		sum += value
	}
	return sum
}

// rankTable is a kernel's parameter with a small value for each rank.
type rankTable [MaxRanks]uint8

func tableOf(values []int) (table rankTable) {
	for i, value := range values {
		table[i] = uint8(value)
	}
	return table
}
