package ep

import (
	"unsafe"

	"moego/pkg/cuda"
)

// The twins of the structs in masking.cuh.
type (
	rollParams struct {
		callParams
		origin uint64
	}

	maskParams struct {
		mask, state, status uint64
		first, end          int32
		masks               bool
	}
)

// launchWithRoll is launch for a call that heeds the mask.
func (g *gpuBackend) launchWithRoll(c *call, sends, receives bool) error {
	if sends && c.kind != refusalKind {
		if err := g.launchOne(c, true, false); err != nil {
			return err
		}
	}
	p := rollParams{g.callParams(c, sends, receives), c.originAddress(g.islands)}
	launch := g.launchShape(c)
	launch.Blocks = 1
	if err := g.kernels["call_roll"].Launch(launch, unsafe.Pointer(&p)); err != nil || !receives {
		return err
	}
	return g.launchOne(c, false, true)
}

func (g *gpuBackend) editMask(edit *maskEdit, stream cuda.Stream) error {
	p := maskParams{uint64(g.mask), g.address(), edit.status.Address(), int32(edit.first), int32(edit.end), edit.masks}
	return g.device.Do(func() error {
		if err := g.follow(stream); err != nil {
			return err
		}
		return g.kernels["edit_mask"].Launch(cuda.Launch{Blocks: 1, Threads: MaxRanks, Stream: stream}, unsafe.Pointer(&p))
	})
}
