package ep

import (
	"cmp"
	"slices"

	"moego/pkg/tensor"
)

// islands is one rank's map of the group. An island is a set of ranks that can map each other's memory. On every other
// island a rank has a relay, which acts for it there, and whose guest it is. On its own island it is its own relay.
type islands struct {
	rank       int
	of         []int // each rank's island
	neighbours []int // the ranks of this island
	relays     []int // for each rank, the index among the neighbours of its relay here
	seats      []int // for each rank, its place among that relay's guests, which is 0 for the relay itself
	guests     []int // of this rank, which is among them
	gates      []int // this rank's relay on each island
}

func mapIslands(rank int, of []int) *islands {
	members := make([][]int, slices.Max(of)+1)
	for member, island := range of {
		members[island] = append(members[island], member)
	}
	m := &islands{rank: rank, of: of, neighbours: members[of[rank]], relays: relaysOn(of[rank], members)}
	for island := range members {
		m.gates = append(m.gates, members[island][relaysOn(island, members)[rank]])
	}
	m.seats = make([]int, len(of))
	taken := make([]int, len(m.neighbours))
	for guest, relay := range m.relays {
		if of[guest] != of[rank] {
			taken[relay]++
			m.seats[guest] = taken[relay]
		}
		if m.neighbours[relay] == rank {
			m.guests = append(m.guests, guest)
		}
	}
	return m
}

// relaysOn deals the other islands' ranks out evenly. Between islands of one size, a rank's relay has its own index,
// which keeps their traffic on one rail of the network.
func relaysOn(island int, members [][]int) []int {
	order := slices.Concat(members[island], slices.Concat(members[:island]...), slices.Concat(members[island+1:]...))
	relays := make([]int, len(order))
	for i, rank := range order {
		relays[rank] = i % len(members[island])
	}
	return relays
}

func (m *islands) count() int { return len(m.gates) }

// index is this rank's among its neighbours.
func (m *islands) index() int { return m.relays[m.rank] }

// writer is the neighbour that writes a sender's signals here.
func (m *islands) writer(sender int) int { return m.neighbours[m.relays[sender]] }

func (m *islands) isNeighbour(rank int) bool { return m.of[rank] == m.of[m.rank] }

func (m *islands) mostSeats() int { return slices.Max(m.seats) + 1 }

// growth is how many times num_rdma_bytes each neighbour allocates, so that what is enough for one rank's return slots
// is enough for all its guests'. A size hint already has room for a row from each rank, if that is more. A top-k of 0
// stands for any.
func (m *islands) growth(topK int) int {
	topK = cmp.Or(topK, MaxTopK)
	return tensor.CeilDiv(m.mostSeats()*topK, max(len(m.of), topK))
}

// transfer has the bytes that go to each rank and come from each. They lie in that order, with no gaps.
type transfer struct{ send, receive []int }

// outward goes from each rank to its relays.
func (m *islands) outward(toRelay, fromGuest func(rank int) int) transfer {
	t := transfer{make([]int, len(m.of)), make([]int, len(m.of))}
	for _, gate := range m.gates {
		t.send[gate] = toRelay(gate)
	}
	for _, guest := range m.guests {
		t.receive[guest] = fromGuest(guest)
	}
	return t
}

func (t transfer) reversed() transfer { return transfer{t.receive, t.send} }

// starts is where each island's share begins, given the size of the share of each rank.
func (m *islands) starts(sizes []int) []int {
	starts := make([]int, m.count())
	for island, gate := range m.gates {
		starts[island] = total(sizes[:gate])
	}
	return starts
}

// returningParcels is the index of each island's parcel among those that a low-latency combine receives, or -1 for
// this island.
func (m *islands) returningParcels() []int {
	parcels := make([]int, len(m.of))
	for _, gate := range m.gates {
		parcels[gate] = 1
	}
	parcels[m.rank] = 0
	order := m.starts(parcels)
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
