package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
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
	count, forwarderCount, forwardedCount            int32
	isDirect                                         bool
	trace                                            uint64 `cuda:"Trace*"` // null unless writes are traced
}

func islandTablesOf(m *protocol.Islands, trace cuda.Memory) islandTables {
	return islandTables{
		islandOf: tableOf(m.Of), forwarderOf: tableOf(m.Forwarders), returnRegionOf: tableOf(m.ReturnRegions),
		messageOf: tableOf(m.MessageOf()), localPeers: tableOf(m.LocalPeers), forwardedRanks: tableOf(m.ForwardedRanks),
		count: int32(m.Count()), forwarderCount: int32(len(m.OwnForwarders)), forwardedCount: int32(len(m.ForwardedRanks)),
		isDirect: m.IsDirect, trace: uint64(trace),
	}
}

// groupTables is copied to the GPU when the buffer is attached. After that only the mask changes, and only there.
type groupTables struct {
	// Each rank's memory or 0, that of its forwarder here in a call through slots, each local peer's, and only this rank's.
	memories, forwarderMemories, localPeerMemories, ownMemoryOnly [protocol.MaxRanks]uint64

	writers              rankTable                           // each rank's forwarder here
	sourceOrders         [2]struct{ small, large rankTable } // of a dispatch and of a combine
	islands, slotIslands islandTables
	mask                 protocol.Mask
}

// onGPU returns the address of the GPU's copy of a field of the tables.
func onGPU[T any](g *backend, field *T) uint64 {
	return uint64(g.tablesOnGPU) + addressOf(field) - addressOf(&g.tables)
}

func (g *backend) writeTables() error {
	if err := g.startTrace(); err != nil {
		return err
	}
	m, t := g.islands, &g.tables
	t.islands, t.slotIslands = islandTablesOf(m, g.trace), islandTablesOf(g.slotIslands, g.trace)
	for rank, memory := range g.memory.Ranks {
		t.memories[rank], t.forwarderMemories[rank] = memory, g.memory.Ranks[g.slotIslands.Writer(rank)]
		t.writers[rank] = uint8(m.Writer(rank))
	}
	t.ownMemoryOnly[g.Rank] = g.Address()
	for _, operation := range []protocol.Operation{protocol.Dispatch, protocol.Combine} {
		orders := &t.sourceOrders[operation]
		orders.small, orders.large = tableOf(m.SourceOrder(operation, false)), tableOf(m.SourceOrder(operation, true))
	}
	for i, rank := range m.LocalPeers {
		t.localPeerMemories[i] = g.memory.Ranks[rank]
	}
	return g.tablesOnGPU.Write(unsafe.Slice((*uint64)(unsafe.Pointer(t)), unsafe.Sizeof(*t)/8))
}
