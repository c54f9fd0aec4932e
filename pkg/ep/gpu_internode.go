package ep

import (
	"errors"
	"slices"
	"sync/atomic"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// watch lies in mapped host memory, where a thread of the host gives transfers their deadline.
type watch struct {
	transferIDs [MaxRanks]atomic.Uint64 // of each communicator: differs for each transfer, and is 0 between them
	dropped     [MaxRanks]atomic.Uint64 // set by the host before it aborts the communicator to one peer
	aborted     atomic.Uint64           // set by the host before it aborts all the transfers
	mismatched  atomic.Uint64           // ranks have queued transfers that do not match
	ticket      atomic.Uint64           // of the launch that wrote the headers
	headers     [maxHeaderWords]int32
}

// The parameters of the kernels in kernels/internode.
type (
	headerParams struct {
		streamParams
		headers       uint64 `cuda:"int*"` // [outgoing, incoming][ranks][words]
		watch         uint64 `cuda:"Watch*"`
		dispatchID    uint64 `cuda:"const int*"` // of the call's handle, if it has one
		sent          uint64 `cuda:"const int*"` // tokens for each rank, and then for each island
		expertCounts  uint64 `cuda:"const int*"` // when routing
		topkIdx       uint64 `cuda:"const i64*"` // when routing
		ticket, nonce uint64
		words         int32
		communicators int32 // one for all the ranks, or one for each
		forwarder     int32 // this rank, as the routing's list of forwarders knows it
		optimistic    bool
		islandOf      rankTable
	}

	packing[Params any] struct {
		dispatch                      Params
		messages                      uint64 `cuda:"u8*"`
		messageBytes, rowsAt, islands int
	}

	returnParams struct {
		combine                      combineParams
		messages                     uint64 `cuda:"u8*"`
		messageBytes, forwardedRanks int
		returnRegions                rankTable
		messageOf                    rankTable // plus one: the message with the rows of a rank's experts, or 0 for a rank of this island
	}

	numberingParams struct {
		inRank                       uint64 `cuda:"const bool*"`
		positions, sent              uint64 `cuda:"int*"`
		pitch, tokens, ranks, places int32
		table                        rankTable
	}

	compactedParams struct {
		slots     uint64 `cuda:"u8*"`
		slotBytes int
		starts    [MaxRanks]int32 // each island's first slot
	}

	compactParams struct {
		normalDispatch normalDispatchParams
		compacted      compactedParams `cuda:"Compacted"`
		inRank         uint64          `cuda:"const bool*"` // when routing
	}

	sumParams struct {
		normalCombine normalCombineParams
		compacted     compactedParams `cuda:"Compacted"`
	}
)

var (
	internodeProgram = programOf("internode/internode.cu", blockThreads, 2, true)
	internodeKernels = []string{
		"write_headers", "read_headers", "watch_transfer", "end_transfer", "pack_bf16", "pack_fp8", "pack_nvfp4", "forward_bf16", "forward_fp8",
		"forward_nvfp4", "stage_rows", "pack_return_regions", "unpack_rows", "number_for_islands", "number_for_local_peers",
		"compact_tokens", "sum_compacted",
	}
	loadedInternodeKernels jit.Memo[int, map[string]cuda.Kernel]
)

type gpuPacker struct {
	*gpuBackend
	jobs      map[string]cuda.Kernel
	watch     *watch
	headers   uint64
	side      cuda.Stream
	jobStream cuda.Stream // the call's stream, or the side stream
}

func (g *gpuBackend) withPacking() (packer, error) {
	p := &gpuPacker{gpuBackend: g}
	var err error
	if p.jobs, err = loadKernels(&loadedInternodeKernels, internodeProgram, g.device, internodeKernels...); err != nil {
		return nil, err
	}
	return p, g.device.SetUp(func() (err error) {
		p.watch, err = cuda.AllocateMapped[watch]()
		return err
	})
}

func (g *gpuPacker) close() error {
	return errors.Join(g.gpuBackend.close(), g.device.SetUp(func() error { return cuda.FreeMapped(g.watch) }))
}

func (g *gpuPacker) join(headers *tensor.View, side cuda.Stream) {
	g.headers, g.side = headers.Address(), side
}

func (g *gpuPacker) begin(c *call) (captured bool, err error) {
	g.jobStream = c.stream
	err = g.device.Do(func() (err error) {
		if c.capture, err = c.stream.Capture(); err != nil {
			return err
		}
		return g.followFor(c)
	})
	return c.capture != 0, err
}

func (g *gpuPacker) switchStream(c *call, onSideStream bool) error {
	earlier := g.jobStream
	g.jobStream = c.stream
	if onSideStream {
		g.jobStream = g.side
	}
	return g.device.Do(func() error { return g.jobStream.Wait(earlier) })
}

func (g *gpuPacker) run(c *call, name string, blocks int, parameters unsafe.Pointer) error {
	launch := cuda.Launch{Blocks: blocks, Threads: blockThreads, SharedBytes: sharedBytes(g.Ranks, c.shape.Experts), Stream: g.jobStream}
	return g.device.Do(func() error { return g.jobs[name].Launch(launch, parameters) })
}

// sending describes a job of the call that has not been counted yet.
func (g *gpuPacker) sending(c *call) callParams {
	common := g.callParams(c, true, false)
	common.admitsNextKernel = false
	return common
}

func (g *gpuPacker) headerParams(c *call, optimistic bool) *headerParams {
	p := &headerParams{
		streamParams: g.streamParams(c, g.sending(c)), headers: g.headers, watch: addressOf(g.watch), ticket: g.ticket,
		dispatchID: c.dispatchIDAddress(g.islands), communicators: int32(g.communicators()),
		words: int32(headerWords(g.Ranks)), forwarder: int32(g.islands.index()), optimistic: optimistic, islandOf: tableOf(g.islands.of),
	}
	p.call.receives = c.kind.hasFixedSize()
	if c.kind.isNormal() {
		p.sent = c.routing().Sent.Address()
	}
	if s := &c.normalDispatch; c.kind == routeKind {
		p.expertCounts, p.topkIdx, p.nonce = s.ExpertCounts.Address(), s.Tokens.TopKIdx.Address(), uint64(c.rows.nonce)
	}
	return p
}

func (g *gpuPacker) writeHeaders(c *call, optimistic bool) error {
	g.ticket++
	return g.run(c, "write_headers", 1, unsafe.Pointer(g.headerParams(c, optimistic)))
}

func (g *gpuPacker) readHeaders(c *call, optimistic bool) error {
	return g.run(c, "read_headers", 1, unsafe.Pointer(g.headerParams(c, optimistic)))
}

func (g *gpuPacker) published() headers {
	return headers{slices.Clone(g.watch.headers[:2*g.Ranks*headerWords(g.Ranks)]), g.Ranks}
}

func (g *gpuPacker) seeHeaders(c *call) (h headers, seen bool, err error) {
	seen, err = g.awaitTicket(&g.watch.ticket, c.stream)
	if seen {
		h = g.published()
	}
	return h, seen, err
}

func (g *gpuPacker) watchTransfer(c *call, starts bool) error {
	p := g.headerParams(c, false)
	p.call.sends = starts
	return g.run(c, "watch_transfer", 1, unsafe.Pointer(p))
}

func (g *gpuPacker) endTransfer(rank int, stream cuda.Stream) error {
	transferID := addressOf(&g.watch.transferIDs[rank])
	return g.device.Do(func() error {
		return g.jobs["end_transfer"].Launch(cuda.Launch{Blocks: 1, Threads: 1, Stream: stream}, unsafe.Pointer(&transferID))
	})
}

func (g *gpuPacker) breakBuffer()            { g.record.timedOut.Store(1) }
func (g *gpuPacker) abort()                  { g.watch.aborted.Store(1) }
func (g *gpuPacker) drop(rank int)           { g.watch.dropped[rank].Store(1) }
func (g *gpuPacker) isDropped(rank int) bool { return g.watch.dropped[rank].Load() != 0 }

func (g *gpuPacker) watchHeaders() {} // the kernel that writes them starts the watch
func (g *gpuPacker) transferID(communicator int) uint64 {
	return g.watch.transferIDs[communicator].Load()
}

func (g *gpuPacker) mismatched() *headers {
	if g.watch.mismatched.Load() == 0 {
		return nil
	}
	h := g.published()
	return &h
}

func (g *gpuPacker) packTokens(c *call, sendBuffer *tensor.View) error {
	if c.elasticDispatch != nil {
		return g.packPayload(c, sendBuffer)
	}
	message := c.message()
	return g.run(c, "pack_"+c.format.family(), g.blocks, unsafe.Pointer(&packing[dispatchParams]{
		dispatch: dispatchParamsOf(c, g.sending(c)),
		messages: sendBuffer.Address(), messageBytes: message.bytes, rowsAt: message.rowsAt, islands: g.islands.count(),
	}))
}

func (g *gpuPacker) forwardTokens(c *call, receiveBuffer *tensor.View) error {
	if c.elasticDispatch != nil {
		return g.forwardPayload(c, receiveBuffer)
	}
	p := dispatchParamsOf(c, g.sending(c))
	if c.format == FP8PackedExponents {
		p.casting.format = FP8PowersOfTwo // the receivers pack the scales
	}
	return g.forEachForwardedRank(c, receiveBuffer, &p.call, &p.x, &p.topkIdx, func() error {
		return g.run(c, "forward_"+c.format.family(), g.blocks, unsafe.Pointer(&p))
	})
}

// forEachForwardedRank points a dispatch's parameters at each forwarded rank's message in turn, and sends it on.
func (g *gpuPacker) forEachForwardedRank(c *call, receiveBuffer *tensor.View, common *callParams, x, topkIdx *uint64, send func() error) (err error) {
	message := c.message()
	for i := 0; i < len(g.islands.forwardedRanks) && err == nil; i++ {
		common.rank, common.tokens, *topkIdx = int32(g.islands.forwardedRanks[i]), common.capacity, receiveBuffer.Address()+uint64(i*message.bytes)
		*x = *topkIdx + uint64(message.rowsAt)
		err = send()
	}
	return err
}

func (g *gpuPacker) returnParams(c *call, messages uint64) *returnParams {
	p := &returnParams{
		combine: combineParamsOf(c, g.sending(c)), messages: messages, messageBytes: c.shape.returnRegionBytes(),
		forwardedRanks: len(g.islands.forwardedRanks) - 1, returnRegions: tableOf(g.islands.returnRegions),
	}
	order := g.islands.returningMessages()
	for rank, island := range g.islands.of {
		p.messageOf[rank] = uint8(order[island] + 1)
	}
	return p
}

func (g *gpuPacker) stageRows(c *call) error {
	p := g.returnParams(c, 0)
	p.combine.call.memories = g.tables.forwarders
	return g.run(c, "stage_rows", g.blocks, unsafe.Pointer(p))
}

func (g *gpuPacker) packReturnRegions(c *call, sendBuffer *tensor.View) error {
	return g.run(c, "pack_return_regions", g.blocks, unsafe.Pointer(g.returnParams(c, sendBuffer.Address())))
}

func (g *gpuPacker) unpackRows(c *call, receiveBuffer *tensor.View) error {
	return g.run(c, "unpack_rows", g.blocks, unsafe.Pointer(g.returnParams(c, receiveBuffer.Address())))
}

func (g *gpuPacker) numberForIslands(c *call) error {
	s := &c.normalDispatch
	return g.run(c, "number_for_islands", 1, unsafe.Pointer(&numberingParams{
		inRank: s.InRank.Address(), positions: s.Routing.Positions.Address(), sent: s.Sent.Address(),
		pitch: int32(g.Ranks), tokens: int32(c.shape.Tokens), ranks: int32(g.Ranks), places: int32(g.islands.count()),
		table: tableOf(g.islands.of),
	}))
}

func (g *gpuPacker) numberForLocalPeers(c *call) error {
	return g.run(c, "number_for_local_peers", 1, unsafe.Pointer(&numberingParams{
		inRank: c.packed.Address() + uint64(c.usedSlotBytes()), positions: c.normalDispatch.Routing.Positions.Address(),
		pitch: int32(c.packed.Size(-1)), tokens: int32(c.shape.Tokens), places: int32(len(g.islands.localPeers)),
		table: tableOf(g.islands.localPeers),
	}))
}

// overIslands describes a job on compacted slots. These take as many SMs as the rings do, each with twice the blocks.
func (g *gpuPacker) overIslands(c *call, s compacted) (shared streamParams, p compactedParams, blocks int) {
	shared = g.streamParams(c, g.sending(c))
	shared.call.ranks = int32(g.islands.count())
	p.slots, p.slotBytes = s.slots.Address(), s.slotBytes
	for island, start := range s.starts {
		p.starts[island] = int32(start)
	}
	return shared, p, min(max(1, 2*c.sms()), g.blocks)
}

func (g *gpuPacker) compactTokens(c *call, s compacted) error {
	shared, compacted, blocks := g.overIslands(c, s)
	return g.run(c, "compact_tokens", blocks, unsafe.Pointer(&compactParams{
		normalDispatch: normalDispatchParamsOf(c, shared), compacted: compacted, inRank: c.normalDispatch.InRank.Address(),
	}))
}

func (g *gpuPacker) sumCompacted(c *call, s compacted) error {
	shared, compacted, blocks := g.overIslands(c, s)
	return g.run(c, "sum_compacted", blocks, unsafe.Pointer(&sumParams{normalCombine: normalCombineParamsOf(c, shared), compacted: compacted}))
}
