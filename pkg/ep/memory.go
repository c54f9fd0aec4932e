package ep

import (
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// layOut divides a rank's memory: the areas for slots, which with a mask each local peer has to itself, and then the rings.
func (b *Buffer) layOut() {
	b.slotIslands = b.islands.ForSlots(&b.Config)
	b.growth = b.slotIslands.Growth(b.TopK)
	// Even the smallest buffer has room to refuse a call.
	bytes := max(b.Bytes*b.growth, protocol.Needs{SignalBytes: protocol.SignatureBytes(b.Ranks)}.MemoryBytes())
	b.areas = protocol.AreasOf(bytes)
	if b.Shrinks {
		b.areas.SenderRegionBytes, b.growth = 2*b.areas.AreaBytes, len(b.islands.LocalPeers)
		bytes *= b.growth
	}
	b.ringsAt = tensor.Align(bytes, protocol.LineBytes)
}
