package peer

import "moego/pkg/topology"

// links tests a rank's links to its peers, since a mapping can succeed and still lose writes, as behind an IOMMU. Each
// rank writes a probe to each peer: the 32-bit word of the peer's memory whose index is the writer's rank.
type links struct {
	rank   int
	peers  []int
	failed []topology.FailedLink
}

const probeBytes = 4

// probeFor depends on the owner, so that a probe that reaches the wrong rank does not count.
func probeFor(owner int) uint32 { return 0xA5C30000 | uint32(owner) }

func linksOf(rank int, offers []Offer) links {
	l := links{rank: rank}
	for peer, offer := range offers {
		if peer != rank && offer != (Offer{}) {
			l.peers = append(l.peers, peer)
		}
	}
	return l
}

func (l *links) cannotWrite(owner int, cause error) {
	l.failed = append(l.failed, topology.FailedLink{Writer: l.rank, Owner: owner, Cause: cause.Error()})
}

// check returns the links that this rank could not write to, and those whose probes have not reached it.
func (l *links) check(probes []uint32) []topology.FailedLink {
	failed := l.failed
	for _, writer := range l.peers {
		if probes[writer] != probeFor(l.rank) {
			failed = append(failed, topology.FailedLink{Writer: writer, Owner: l.rank, Cause: "a test write did not arrive"})
		}
	}
	return failed
}
