package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/env"
	"moego/pkg/ep/internal/protocol"
)

// tracesWrites says whether kernels list their writes, as trace.cuh describes. It is for development.
func tracesWrites() bool { return env.Get("MOEGO_TRACE_WRITES") != "" }

// trace is what kernels have listed since its count was last zeroed.
type trace struct {
	Count       uint64
	MemoryBytes uint64
	Writes      [1 << 20]struct{ Warp, Rank, Bytes int32 } `cuda:"TracedWrite"`
}

func (g *backend) startTrace() (err error) {
	if !tracesWrites() {
		return nil
	}
	if g.trace, err = cuda.Allocate(int(unsafe.Sizeof(trace{}))); err != nil {
		return err
	}
	return g.trace.Write([]uint64{0, uint64(g.memory.Offer.Bytes)})
}

func (g *backend) Trace() protocol.Memory {
	if g.trace == 0 {
		return protocol.Memory{}
	}
	return protocol.Memory{Address: int(g.trace), Bytes: int(unsafe.Sizeof(trace{}))}
}
