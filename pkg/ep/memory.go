package ep

import (
	"slices"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

func islandsOf(config *Config, sites []topology.Site) *protocol.Islands {
	of := topology.Islands(sites)
	if config.Shrinks && slices.Max(of) > 0 { // if a forwarder died, the ranks behind it would be cut off too
		for rank := range of {
			of[rank] = rank
		}
	}
	return protocol.MapIslands(config.Rank, of)
}

func (b *Buffer) layOut() {
	b.growth = b.islands.Growth(b.TopK)
	// Even the smallest buffer has room to refuse a call.
	bytes := max(b.Bytes*b.growth, protocol.Needs{SignalBytes: protocol.SignatureBytes(b.Ranks)}.MemoryBytes())
	b.areas = protocol.AreasOf(bytes)
	if b.Shrinks && b.islands.Count() == 1 {
		b.areas.SenderRegionBytes, b.growth, bytes = 2*b.areas.AreaBytes, b.Ranks, b.Ranks*bytes
	}
	b.ringsAt = tensor.Align(bytes, protocol.LineBytes)
}
