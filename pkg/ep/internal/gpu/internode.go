package gpu

import (
	"errors"
	"slices"
	"sync/atomic"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// watch lies in mapped host memory, where a thread of the host gives transfers their deadline.
type watch struct {
	transferIDs [protocol.MaxRanks]atomic.Uint64 // of each communicator: differs for each transfer, and is 0 between them
	dropped     [protocol.MaxRanks]atomic.Uint64 // set by the host before it aborts the communicator to one peer
	aborted     atomic.Uint64                    // set by the host before it aborts all the transfers
	mismatched  atomic.Uint64                    // ranks have queued transfers that do not match
	ticket      atomic.Uint64                    // of the launch that wrote the headers
	headers     [protocol.MaxHeaderWords]int32
}

// The parameters of the kernels in headers.cuh, messages.cuh and compacted.cuh.
type (
	headerParams struct {
		dispatchParams
		headers       uint64 `cuda:"int*"` // [outgoing, incoming][ranks][words]
		watch         uint64 `cuda:"Watch*"`
		words         int32
		communicators int32
		hasHandle     bool
		optimistic    bool
	}

	packParams struct {
		dispatch                      dispatchParams
		messages                      uint64 `cuda:"u8*"`
		messageBytes, rowsAt, islands int
	}

	numberingParams struct {
		inRank                       uint64 `cuda:"const bool*"`
		positions, sent              uint64 `cuda:"int*"`
		islands                      uint64 `cuda:"const Islands*"`
		pitch, tokens, ranks, places int32
	}

	compactedParams struct {
		slots     uint64 `cuda:"u8*"`
		slotBytes int
		starts    [protocol.MaxRanks]int32 // each island's first slot
	}

	compactParams struct {
		dispatch  dispatchParams
		compacted compactedParams `cuda:"Compacted"`
	}

	sumParams struct {
		combine   combineParams
		compacted compactedParams `cuda:"Compacted"`
	}
)

type packer struct {
	*backend
	watch     *watch
	headers   uint64
	side      cuda.Stream
	jobStream cuda.Stream // the call's stream, or the side stream
}

func (g *backend) Packer() (protocol.Packer, error) {
	p := &packer{backend: g}
	return p, g.device.SetUp(func() (err error) {
		p.watch, err = cuda.AllocateMapped[watch]()
		return err
	})
}

func (g *packer) Close() error {
	return errors.Join(g.backend.Close(), g.device.SetUp(func() error { return cuda.FreeMapped(g.watch) }))
}

func (g *packer) Join(headers *tensor.View, side cuda.Stream) {
	g.headers, g.side = headers.Address(), side
}

func (g *packer) Begin(c *protocol.Call) error {
	g.jobStream = c.Stream
	return g.device.Do(func() (err error) {
		if c.Capture, err = c.Stream.Capture(); err != nil {
			return err
		}
		return g.followFor(c)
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

func (g *packer) headerParams(c *protocol.Call, optimistic bool) *headerParams {
	p := &headerParams{
		dispatchParams: g.dispatchParams(c, g.sending(c)), headers: g.headers, watch: addressOf(g.watch),
		words: int32(protocol.HeaderWords(g.Ranks)), communicators: int32(g.Communicators()),
		hasHandle: c.HasHandle(), optimistic: optimistic,
	}
	p.ticket, p.call.receives = g.ticket, c.HasFixedSize()
	return p
}

func (g *packer) WriteHeaders(c *protocol.Call, optimistic bool) error {
	g.ticket++
	return g.run(c, g.headerJobs["write_headers"], 1, unsafe.Pointer(g.headerParams(c, optimistic)))
}

func (g *packer) ReadHeaders(c *protocol.Call, optimistic bool) error {
	return g.run(c, g.headerJobs["read_headers"], 1, unsafe.Pointer(g.headerParams(c, optimistic)))
}

func (g *packer) published() protocol.Headers {
	return protocol.Headers{Words: slices.Clone(g.watch.headers[:2*g.Ranks*protocol.HeaderWords(g.Ranks)]), Ranks: g.Ranks}
}

func (g *packer) SeeHeaders(c *protocol.Call) (h protocol.Headers, seen bool, err error) {
	seen, err = g.awaitTicket(&g.watch.ticket, c.Stream)
	if seen {
		h = g.published()
	}
	return h, seen, err
}

func (g *packer) WatchTransfer(c *protocol.Call, starts bool) error {
	p := g.headerParams(c, false)
	p.call.sends = starts
	return g.run(c, g.headerJobs["watch_transfer"], 1, unsafe.Pointer(p))
}

func (g *packer) EndTransfer(rank int, stream cuda.Stream) error {
	transferID := addressOf(&g.watch.transferIDs[rank])
	return g.device.Do(func() error {
		return g.headerJobs["end_transfer"].Launch(cuda.Launch{Blocks: 1, Threads: 1, Stream: stream}, unsafe.Pointer(&transferID))
	})
}

func (g *packer) BreakBuffer()            { g.faults.TimedOut.Store(1) }
func (g *packer) Abort()                  { g.watch.aborted.Store(1) }
func (g *packer) Drop(rank int)           { g.watch.dropped[rank].Store(1) }
func (g *packer) IsDropped(rank int) bool { return g.watch.dropped[rank].Load() != 0 }

func (g *packer) TransferID(communicator int) uint64 { return g.watch.transferIDs[communicator].Load() }

func (g *packer) Mismatched() *protocol.Headers {
	if g.watch.mismatched.Load() == 0 {
		return nil
	}
	h := g.published()
	return &h
}

func (g *packer) slotJob(c *protocol.Call, name string) cuda.Kernel {
	return (*g.slotKernels(c.IsPadded()))[name]
}

func (g *packer) PackTokens(c *protocol.Call, sendBuffer *tensor.View) error {
	rowsAt, bytes := c.Shape.Message(c.Slots.SlotBytes)
	return g.run(c, g.slotJob(c, entriesOf(c.Format).pack), g.blocksFor(c), unsafe.Pointer(&packParams{
		dispatch: g.dispatchParams(c, g.sending(c)),
		messages: sendBuffer.Address(), messageBytes: bytes, rowsAt: rowsAt, islands: g.islands.Count(),
	}))
}

// ForwardTokens points the dispatch at each forwarded rank's message in turn, and sends it on.
func (g *packer) ForwardTokens(c *protocol.Call, receiveBuffer *tensor.View) error {
	p := g.dispatchParams(c, g.sending(c))
	if c.Format == protocol.FP8PackedExponents {
		p.row.format = protocol.FP8PowersOfTwo // the receivers pack the scales
	}
	rowsAt, bytes := c.Shape.Message(c.Slots.SlotBytes)
	for i, rank := range g.islands.ForwardedRanks {
		message := receiveBuffer.Address() + uint64(i*bytes)
		p.call.rank, p.call.tokens = int32(rank), p.call.capacity
		p.tokens.topkIdx, p.tokens.values = message, message+uint64(rowsAt)
		if err := g.run(c, g.slotJob(c, entriesOf(c.Format).forward), g.blocksFor(c), unsafe.Pointer(&p)); err != nil {
			return err
		}
	}
	return nil
}

func (g *packer) StagePartials(c *protocol.Call) (done bool, err error) {
	common := g.sending(c)
	common.memories = g.table(forwarderMemoriesAt)
	return true, g.device.Do(func() error { return g.launchSlots(c, common, g.jobShape(c, g.blocksFor(c))) })
}

func (g *packer) PackPartials(c *protocol.Call, sendBuffer *tensor.View) error {
	p := g.combineParams(c, g.sending(c))
	p.messages = sendBuffer.Address()
	return g.run(c, g.slotJob(c, "pack_partials"), g.blocksFor(c), unsafe.Pointer(&p))
}

func (g *packer) NumberForIslands(c *protocol.Call) error {
	return g.run(c, g.headerJobs["number_for_islands"], 1, unsafe.Pointer(&numberingParams{
		inRank: c.InRank.Address(), positions: c.Handle.Positions.Address(), sent: c.Handle.Sent.Address(), islands: g.table(islandsAt),
		pitch: int32(g.Ranks), tokens: int32(c.Shape.Tokens), ranks: int32(g.Ranks), places: int32(g.islands.Count()),
	}))
}

func (g *packer) NumberForLocalPeers(c *protocol.Call) error {
	return g.run(c, g.headerJobs["number_for_local_peers"], 1, unsafe.Pointer(&numberingParams{
		inRank: c.Staged.Address() + uint64(c.Rings.UsedBytes), positions: c.Handle.Positions.Address(), islands: g.table(islandsAt),
		pitch: int32(c.Staged.Size(-1)), tokens: int32(c.Shape.Tokens), places: int32(len(g.islands.LocalPeers)),
	}))
}

// overIslands describes a job on compacted slots. These take as many SMs as the rings do, each with twice the blocks.
func (g *packer) overIslands(c *protocol.Call, s protocol.Compacted) (common *callParams, p compactedParams, blocks int) {
	common = g.sending(c)
	common.ranks = int32(g.islands.Count())
	p.slots, p.slotBytes = s.Slots.Address(), s.SlotBytes
	for island, start := range s.Starts {
		p.starts[island] = int32(start)
	}
	return common, p, min(max(1, 2*c.SMs), g.blocks)
}

func (g *packer) CompactTokens(c *protocol.Call, s protocol.Compacted) error {
	common, compacted, blocks := g.overIslands(c, s)
	return g.run(c, g.headerJobs["compact_tokens"], blocks, unsafe.Pointer(&compactParams{g.dispatchParams(c, common), compacted}))
}

func (g *packer) SumCompacted(c *protocol.Call, s protocol.Compacted) error {
	common, compacted, blocks := g.overIslands(c, s)
	return g.run(c, g.headerJobs["sum_compacted"], blocks, unsafe.Pointer(&sumParams{g.combineParams(c, common), compacted}))
}
