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
	headers              uint64 `cuda:"int*"` // [outgoing, incoming][ranks][words]
	watch                uint64 `cuda:"Watch*"`
	words, communicators int32
	optimistic           bool
}

// stagingParams is for those in messages.cuh and compacted.cuh. Each reads only the part for its operation.
type stagingParams struct {
	dispatch             dispatchParams
	combine              combineParams
	memory               uint64 `cuda:"u8*"`
	messageBytes, rowsAt int
	slotBytes            int
	starts               [protocol.MaxRanks]int32 // each island's first compacted slot
}

type packer struct {
	*backend
	headers   uint64
	side      cuda.Stream
	jobStream cuda.Stream // the call's stream, or the side stream
}

func (g *backend) Packer() protocol.Packer { return &packer{backend: g} }

func (g *packer) Watch() *protocol.Watch { return &g.mapped.watch }
func (g *packer) Abort()                 { g.Watch().Aborted.Store(1) }
func (g *packer) BreakBuffer()           { g.Faults().TimedOut.Store(1) }

func (g *packer) Join(headers *tensor.View, side cuda.Stream) {
	g.headers, g.side = headers.Address(), side
}

func (g *packer) Begin(c *protocol.Call) error {
	g.jobStream = c.Stream
	return g.device.Do(func() (err error) {
		if c.Capture, err = c.Stream.Capture(); err != nil {
			return err
		}
		return g.order.add(c.Stream, c.Ordered)
	})
}

func (g *packer) SwitchStream(c *protocol.Call, onSideStream bool) error {
	earlier := g.jobStream
	g.jobStream = c.Stream
	if onSideStream {
		g.jobStream = g.side
	}
	return g.device.Do(func() error { return g.jobStream.Wait(earlier) })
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
		words: int32(protocol.HeaderWords(g.Ranks)), communicators: int32(g.Communicators()), optimistic: c.Optimistic,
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

func (g *packer) slotJob(c *protocol.Call, name string) cuda.Kernel {
	return (*g.slotKernels(c.IsPadded()))[name]
}

func (g *packer) PackTokens(c *protocol.Call) error {
	p := stagingParams{dispatch: g.dispatchParams(c, g.sending(c)), memory: c.ToSend.Address()}
	p.rowsAt, p.messageBytes = c.Shape.Message(c.Slots.SlotBytes)
	return g.run(c, g.slotJob(c, c.Format.Kernel("pack")), g.blocksFor(c), unsafe.Pointer(&p))
}

// ForwardTokens points the dispatch at each forwarded rank's message in turn, and sends it on.
func (g *packer) ForwardTokens(c *protocol.Call) error {
	p := g.dispatchParams(c, g.sending(c))
	if c.Format == protocol.FP8PackedExponents {
		p.row.format = protocol.FP8PowersOfTwo // the receivers pack the scales
	}
	rowsAt, bytes := c.Shape.Message(c.Slots.SlotBytes)
	return g.queue(func() {
		for i, rank := range g.islands.ForwardedRanks {
			message := c.Received.Address() + uint64(i*bytes)
			p.call.rank, p.call.tokens = int32(rank), p.call.capacity
			p.tokens.topkIdx, p.tokens.values = message, message+uint64(rowsAt)
			g.launchKernel(g.slotJob(c, c.Format.Kernel("forward")), g.jobShape(c, g.blocksFor(c)), unsafe.Pointer(&p))
		}
	})
}

func (g *packer) StagePartials(c *protocol.Call) (done bool, err error) {
	common := g.sending(c)
	common.memories = onGPU(g.backend, &g.tables.forwarderMemories)
	return true, g.queue(func() { g.launchSlots(c, common, g.jobShape(c, g.blocksFor(c))) })
}

func (g *packer) PackPartials(c *protocol.Call) error {
	p := g.combineParams(c, g.sending(c))
	p.messages = c.ToSend.Address()
	return g.run(c, g.slotJob(c, "pack_partials"), g.blocksFor(c), unsafe.Pointer(&p))
}

// runOnCompacted gives the job some places in place of the call's ranks: islands, or local peers.
func (g *packer) runOnCompacted(c *protocol.Call, job string, blocks, places int, staging *tensor.View) error {
	common := g.sending(c)
	common.ranks = int32(places)
	p := stagingParams{
		dispatch: g.dispatchParams(c, common), combine: g.combineParams(c, common),
		memory: staging.Address(), slotBytes: c.CompactedSlotBytes(),
	}
	for island, start := range c.IslandStarts {
		p.starts[island] = int32(start)
	}
	return g.run(c, g.headerJobs[job], min(max(1, blocks), g.blocks), unsafe.Pointer(&p))
}

func (g *packer) NumberForIslands(c *protocol.Call) error {
	return g.runOnCompacted(c, "number_for_islands", 1, g.islands.Count(), &c.ToSend)
}

func (g *packer) NumberForLocalPeers(c *protocol.Call) error {
	return g.runOnCompacted(c, "number_for_local_peers", 1, len(g.islands.LocalPeers), &c.Received)
}

// CompactTokens and the next take as many SMs as the rings do, each with twice the blocks.
func (g *packer) CompactTokens(c *protocol.Call) error {
	return g.runOnCompacted(c, "compact_tokens", 2*c.SMs, g.islands.Count(), &c.ToSend)
}

func (g *packer) SumCompacted(c *protocol.Call) error {
	return g.runOnCompacted(c, "sum_compacted", 2*c.SMs, g.islands.Count(), &c.Received)
}
