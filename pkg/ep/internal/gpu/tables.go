package gpu

import (
	"unsafe"

	"moego/pkg/ep/internal/protocol"
)

// rankTable has a small value for each rank.
type rankTable [protocol.MaxRanks]uint8

func tableOf(values []int) (table rankTable) {
	for i, value := range values {
		table[i] = uint8(value)
	}
	return table
}

// islandTables is the kernels' copy of protocol.Islands.
type islandTables struct {
	islandOf, forwarderOf, returnRegionOf, messageOf rankTable
	localPeers, forwardedRanks                       rankTable
	forwardedCount                                   int
}

// groupTables lies on the GPU, and never changes once the buffer is attached.
type groupTables struct {
	// Each rank's memory or 0, that of its forwarder here, and each local peer's.
	memories, forwarderMemories, localPeerMemories [protocol.MaxRanks]uint64

	writers rankTable // each rank's forwarder here
	islands islandTables
}

// Where each of the groupTables is.
const (
	memoriesAt          = unsafe.Offsetof(groupTables{}.memories)
	forwarderMemoriesAt = unsafe.Offsetof(groupTables{}.forwarderMemories)
	localPeerMemoriesAt = unsafe.Offsetof(groupTables{}.localPeerMemories)
	writersAt           = unsafe.Offsetof(groupTables{}.writers)
	islandsAt           = unsafe.Offsetof(groupTables{}.islands)
	localPeersAt        = islandsAt + unsafe.Offsetof(islandTables{}.localPeers)
)

func (g *backend) table(offset uintptr) uint64 { return uint64(g.tables) + uint64(offset) }

func (g *backend) writeTables() error {
	m := g.islands
	t := &groupTables{islands: islandTables{
		islandOf: tableOf(m.Of), forwarderOf: tableOf(m.Forwarders), returnRegionOf: tableOf(m.ReturnRegions),
		messageOf: tableOf(m.MessageOf()), localPeers: tableOf(m.LocalPeers),
		forwardedRanks: tableOf(m.ForwardedRanks), forwardedCount: len(m.ForwardedRanks),
	}}
	for rank, memory := range g.memory.Ranks {
		t.memories[rank], t.forwarderMemories[rank], t.writers[rank] = memory, g.memory.Ranks[m.Writer(rank)], uint8(m.Writer(rank))
	}
	for i, rank := range m.LocalPeers {
		t.localPeerMemories[i] = g.memory.Ranks[rank]
	}
	return g.tables.Write(unsafe.Slice((*uint64)(unsafe.Pointer(t)), unsafe.Sizeof(*t)/8))
}
