package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
)

// The parameters of the kernels in masking.cuh.
type (
	livenessParams struct {
		call       callParams `cuda:"Call"`
		dispatchID uint64     `cuda:"const int*"` // of a combine
	}

	maskParams struct {
		mask       uint64 `cuda:"Mask*"`
		state      uint64 `cuda:"State*"`
		status     uint64 `cuda:"int*"` // if present, it gets a copy of the mask, and nothing changes
		first, end int32
		masks      bool
	}
)

// launchWithLivenessCheck is launch for a call that heeds the mask.
func (g *backend) launchWithLivenessCheck(c *protocol.Call, sends, receives bool) error {
	hasRows := c.Operation == protocol.Dispatch || c.Operation == protocol.Combine
	if sends && hasRows {
		if err := g.launchPadded(c, true, false); err != nil {
			return err
		}
	}
	p := livenessParams{call: g.callParams(c, sends, receives)}
	if c.HasHandle() {
		p.dispatchID = g.handleParams(c).dispatchID
	}
	if err := g.paddedSlots["check_liveness"].Launch(g.launchShape(c, 1), unsafe.Pointer(&p)); err != nil || !receives {
		return err
	}
	if !hasRows {
		return g.launchBarrier(c, false)
	}
	return g.launchPadded(c, false, true)
}

func (g *backend) EditMask(edit *protocol.MaskEdit, stream cuda.Stream) error {
	p := maskParams{
		mask: uint64(g.mask), state: g.Address(), status: edit.Status.Address(),
		first: int32(edit.First), end: int32(edit.End), masks: edit.Masks,
	}
	return g.device.Do(func() error {
		if err := g.order.follow(stream); err != nil {
			return err
		}
		launch := cuda.Launch{Blocks: 1, Threads: protocol.MaxRanks, Stream: stream}
		return g.paddedSlots["edit_mask"].Launch(launch, unsafe.Pointer(&p))
	})
}
