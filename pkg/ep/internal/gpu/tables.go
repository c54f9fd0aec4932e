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
	count, forwardedCount                            int32
}

// groupTables is copied to the GPU when the buffer is attached. After that only the mask changes, and only there.
type groupTables struct {
	// Each rank's memory or 0, that of its forwarder here, and each local peer's.
	memories, forwarderMemories, localPeerMemories [protocol.MaxRanks]uint64

	writers rankTable // each rank's forwarder here
	islands islandTables
	mask    protocol.Mask
}

// onGPU returns the address of the GPU's copy of a field of the tables.
func onGPU[T any](g *backend, field *T) uint64 {
	return uint64(g.tablesOnGPU) + addressOf(field) - addressOf(&g.tables)
}

func (g *backend) writeTables() error {
	m, t := g.islands, &g.tables
	t.islands = islandTables{
		islandOf: tableOf(m.Of), forwarderOf: tableOf(m.Forwarders), returnRegionOf: tableOf(m.ReturnRegions),
		messageOf: tableOf(m.MessageOf()), localPeers: tableOf(m.LocalPeers),
		forwardedRanks: tableOf(m.ForwardedRanks), count: int32(m.Count()), forwardedCount: int32(len(m.ForwardedRanks)),
	}
	for rank, memory := range g.memory.Ranks {
		t.memories[rank], t.forwarderMemories[rank], t.writers[rank] = memory, g.memory.Ranks[m.Writer(rank)], uint8(m.Writer(rank))
	}
	for i, rank := range m.LocalPeers {
		t.localPeerMemories[i] = g.memory.Ranks[rank]
	}
	return g.tablesOnGPU.Write(unsafe.Slice((*uint64)(unsafe.Pointer(t)), unsafe.Sizeof(*t)/8))
}
