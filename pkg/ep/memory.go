package ep

import (
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

func islandsOf(config *Config, sites []topology.Site) *protocol.Islands {
	return protocol.MapIslands(config.Rank, topology.Islands(sites))
}

func (b *Buffer) layOut() {
	b.slotIslands = b.islands.ForSlots(&b.Config)
	b.growth = b.slotIslands.Growth(b.TopK)
	// Even the smallest buffer has room to refuse a call.
	bytes := max(b.Bytes*b.growth, protocol.Needs{SignalBytes: protocol.SignatureBytes(b.Ranks)}.MemoryBytes())
	b.areas = protocol.AreasOf(bytes)
	if regions := len(b.islands.LocalPeers); b.Shrinks {
		b.areas.SenderRegionBytes, b.growth, bytes = 2*b.areas.AreaBytes, regions, regions*bytes
	}
	b.ringsAt = tensor.Align(bytes, protocol.LineBytes)
}
