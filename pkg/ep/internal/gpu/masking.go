package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
)

type maskParams struct {
	mask       uint64 `cuda:"Mask*"`
	state      uint64 `cuda:"State*"`
	status     uint64 `cuda:"int*"` // if present, it gets a copy of the mask, and nothing changes
	first, end int32
	masks      bool
}

// launchWithLivenessCheck is launch for a call that heeds the mask.
func (g *backend) launchWithLivenessCheck(c *protocol.Call, sends, receives bool) {
	hasRows := c.Operation == protocol.Dispatch || c.Operation == protocol.Combine
	if sends && hasRows {
		g.launchPadded(c, true, false)
	}
	p := g.dispatchParams(c, new(g.callParams(c, sends, receives)))
	g.launchKernel(g.paddedSlots["check_liveness"], g.launchShape(c, 1), unsafe.Pointer(&p))
	if receives && hasRows {
		g.launchPadded(c, false, true)
	} else if receives {
		g.launchBarrier(c, false)
	}
}

func (g *backend) EditMask(edit *protocol.MaskEdit, stream cuda.Stream) error {
	p := maskParams{
		mask: onGPU(g, &g.tables.mask), state: g.Address(), status: edit.Status.Address(),
		first: int32(edit.First), end: int32(edit.End), masks: edit.Masks,
	}
	return g.queue(func() {
		g.err = g.order.add(stream, false)
		g.launchKernel(g.paddedSlots["edit_mask"], cuda.Launch{Blocks: 1, Threads: protocol.MaxRanks, Stream: stream}, unsafe.Pointer(&p))
	})
}
