package ep

import (
	"unsafe"

	"moego/pkg/cuda"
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
func (g *gpuBackend) launchWithLivenessCheck(c *call, sends, receives bool) error {
	if sends && c.kind != refusalKind {
		if err := g.launchOne(c, true, false); err != nil {
			return err
		}
	}
	p := livenessParams{call: g.callParams(c, sends, receives), dispatchID: c.dispatchIDAddress(g.islands)}
	launch := g.launchShape(c)
	launch.Blocks = 1
	if err := g.kernels["check_liveness"].Launch(launch, unsafe.Pointer(&p)); err != nil || !receives {
		return err
	}
	return g.launchOne(c, false, true)
}

func (g *gpuBackend) editMask(edit *maskEdit, stream cuda.Stream) error {
	p := maskParams{
		mask: uint64(g.mask), state: g.address(), status: edit.status.Address(),
		first: int32(edit.first), end: int32(edit.end), masks: edit.masks,
	}
	return g.device.Do(func() error {
		if err := g.order.follow(stream); err != nil {
			return err
		}
		return g.kernels["edit_mask"].Launch(cuda.Launch{Blocks: 1, Threads: MaxRanks, Stream: stream}, unsafe.Pointer(&p))
	})
}
