package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// headerParams is for the kernels in headers.cuh.
type headerParams struct {
	dispatchParams
	headers                uint64 `cuda:"int*"` // [outgoing, incoming][ranks][words]
	watch                  uint64 `cuda:"Watch*"`
	words, communicators   int32
	optimistic, fitsTokens bool
}

// stagingParams is for the kernels in messages.cuh and compacted.cuh. Each reads only the part for its operation.
type stagingParams struct {
	dispatch                 dispatchParams
	combine                  combineParams
	memory                   uint64 `cuda:"u8*"`
	weights                  uint64 `cuda:"int*"`       // that a combine of padded rows sends, or has received
	dispatchedPositions      uint64 `cuda:"const int*"` // of the forwarded tokens, which a combine renumbers
	messageBytes, rowsAt     int
	slotBytes                int
	messageTokens, ownTokens int32

	// Each island's first compacted slot. Or the first token of each forwarded rank's message, and then the last one's end.
	starts [protocol.MaxRanks + 1]int32
}

// staged is an address in the call's staging.
func staged(c *protocol.Call, at int) uint64 { return c.Staging.Address() + uint64(at) }

type packer struct {
	*backend
	headers          uint64
	side, callStream cuda.Stream
	jobStream        cuda.Stream // one of those
}

func (g *backend) Packer() protocol.Packer { return &packer{backend: g} }

func (g *packer) Watch() *protocol.Watch { return &g.mapped.watch }
func (g *packer) Abort()                 { g.Watch().Aborted.Store(1) }
func (g *packer) BreakBuffer()           { g.Faults().TimedOut.Store(1) }

func (g *packer) Join(headers *tensor.View, side cuda.Stream) {
	g.headers, g.side = headers.Address(), side
}

func (g *packer) Begin(c *protocol.Call) error {
	g.callStream, g.jobStream = c.Stream, c.Stream
	return g.device.Do(func() (err error) {
		if c.Capture, err = c.Stream.Capture(); err != nil {
			return err
		}
		return g.begin(c)
	})
}

func (g *packer) UseSideStream(onSideStream bool) {
	g.jobStream = g.callStream
	if onSideStream {
		g.jobStream = g.side
	}
}

func (g *packer) AwaitOtherStream() error {
	other := g.side
	if g.jobStream == g.side {
		other = g.callStream
	}
	return g.device.Do(func() error { return g.jobStream.Wait(other) })
}

func (g *packer) jobShape(c *protocol.Call, blocks int) cuda.Launch {
	launch := g.launchShape(c, blocks)
	launch.Dependent, launch.Stream = false, g.jobStream
	return launch
}

func (g *packer) run(c *protocol.Call, job cuda.Kernel, blocks int, parameters unsafe.Pointer) error {
	return g.device.Do(func() error { return job.Launch(g.jobShape(c, blocks), parameters) })
}

// sending describes a job of the call that has not been counted yet.
func (g *packer) sending(c *protocol.Call) *callParams {
	common := g.callParams(c, true, false)
	common.admitsNextKernel = false
	return &common
}

// runOnHeaders is told whether a transfer follows the job.
func (g *packer) runOnHeaders(c *protocol.Call, job string, transfersNext bool) error {
	p := headerParams{
		dispatchParams: g.dispatchParams(c, g.sending(c)), headers: g.headers, watch: addressOf(g.Watch()),
		words: int32(protocol.HeaderWords(g.Ranks)), communicators: int32(g.Communicators()),
		optimistic: c.Optimistic, fitsTokens: c.FitsTokens,
	}
	p.ticket, p.call.sends, p.call.receives = g.ticket, transfersNext, c.HasFixedSize()
	return g.run(c, g.headerJobs[job], 1, unsafe.Pointer(&p))
}

func (g *packer) WriteHeaders(c *protocol.Call) error {
	g.ticket++
	return g.runOnHeaders(c, "write_headers", true)
}

func (g *packer) ReadHeaders(c *protocol.Call) error {
	return g.runOnHeaders(c, "read_headers", c.Optimistic)
}

func (g *packer) AwaitHeaders(c *protocol.Call) (seen bool, err error) {
	return g.awaitTicket(&g.Watch().Ticket, c.Stream)
}

func (g *packer) WatchTransfer(c *protocol.Call, starts bool) error {
	return g.runOnHeaders(c, "watch_transfer", starts)
}

func (g *packer) EndTransfer(rank int, stream cuda.Stream) error {
	transferID := addressOf(&g.Watch().TransferIDs[rank])
	return g.device.Do(func() error {
		return g.headerJobs["end_transfer"].Launch(cuda.Launch{Blocks: 1, Threads: 1, Stream: stream}, unsafe.Pointer(&transferID))
	})
}
