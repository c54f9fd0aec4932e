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
	pulses  [MaxRanks]atomic.Uint64 // of each communicator: differs for each transfer, and is 0 between them
	dropped [MaxRanks]atomic.Uint64 // set by the host before it aborts the communicator to one peer
	severed atomic.Uint64           // set by the host before it aborts all the transfers
	torn    atomic.Uint64           // ranks have queued transfers that do not match
	ticket  atomic.Uint64           // of the launch that wrote the headers
	headers [maxHeaderWords]int32
}

// The parameters of the kernels in kernels/relay.
type (
	headerParams struct {
		streamParams
		headers      uint64 `cuda:"int*"` // [outgoing, incoming][ranks][words]
		watch        uint64 `cuda:"Watch*"`
		origin       uint64 `cuda:"const int*"` // of the call's handle, if it has one
		sent         uint64 `cuda:"const int*"` // tokens for each rank, and then for each island
		expertCounts uint64 `cuda:"const int*"` // when routing
		topkIdx      uint64 `cuda:"const i64*"` // when routing
		ticket, salt uint64
		words        int32
		lines        int32 // one for all the ranks, or one for each
		relay        int32 // this rank, as the routing's list of forwarders knows it
		commits      bool
		islandOf     rankTable
	}

	packing[Params any] struct {
		dispatch                     Params
		parcels                      uint64 `cuda:"u8*"`
		parcelBytes, rowsAt, islands int
	}

	returnParams struct {
		combine             combineParams
		parcels             uint64 `cuda:"u8*"`
		parcelBytes, guests int
		seats               rankTable
		parcelOf            rankTable // plus one: the message with the rows of a rank's experts, or 0 for a rank of this island
	}

	numberingParams struct {
		inRank                       uint64 `cuda:"const bool*"`
		positions, sent              uint64 `cuda:"int*"`
		pitch, tokens, ranks, places int32
		table                        rankTable
	}

	stacksParams struct {
		slots     uint64 `cuda:"u8*"`
		slotBytes int
		starts    [MaxRanks]int32 // each island's first slot
	}

	stackParams struct {
		scatter scatterParams
		stacks  stacksParams `cuda:"Stacks"`
		inRank  uint64       `cuda:"const bool*"` // when routing
	}

	sumParams struct {
		gather gatherParams
		stacks stacksParams `cuda:"Stacks"`
	}
)

var (
	relayProgram = programOf("relay/relay.cu", blockThreads, 2, true)
	relayKernels = []string{
		"write_headers", "read_headers", "watch_transfer", "end_pulse", "pack_bf16", "pack_fp8", "pack_nvfp4", "relay_bf16", "relay_fp8",
		"relay_nvfp4", "seat_rows", "pack_seats", "unpack_rows", "number_for_islands", "number_for_neighbours",
		"stack_tokens", "sum_stacks",
	}
	loadedRelayKernels jit.Memo[int, map[string]cuda.Kernel]
)

type gpuPacker struct {
	*gpuBackend
	jobs    map[string]cuda.Kernel
	watch   *watch
	headers uint64
	side    cuda.Stream
	lane    cuda.Stream // that jobs go on
}

func (g *gpuBackend) withPacking() (packer, error) {
	p := &gpuPacker{gpuBackend: g}
	var err error
	if p.jobs, err = loadKernels(&loadedRelayKernels, relayProgram, g.device, relayKernels...); err != nil {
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
	g.lane = c.stream
	err = g.device.Do(func() (err error) {
		if c.capture, err = c.stream.Capture(); err != nil {
			return err
		}
		return g.followFor(c)
	})
	return c.capture != 0, err
}

func (g *gpuPacker) moveAside(c *call, aside bool) error {
	earlier := g.lane
	if g.lane = c.stream; aside {
		g.lane = g.side
	}
	return g.device.Do(func() error { return g.lane.Wait(earlier) })
}

func (g *gpuPacker) run(c *call, name string, blocks int, parameters unsafe.Pointer) error {
	launch := cuda.Launch{Blocks: blocks, Threads: blockThreads, SharedBytes: sharedBytes(g.Ranks, c.shape.Experts), Stream: g.lane}
	return g.device.Do(func() error { return g.jobs[name].Launch(launch, parameters) })
}

// sending describes a job of the call that has not been counted yet.
func (g *gpuPacker) sending(c *call) callParams {
	common := g.callParams(c, true, false)
	common.admitsNextKernel = false
	return common
}

func (g *gpuPacker) headerParams(c *call, commits bool) *headerParams {
	p := &headerParams{
		streamParams: g.streamParams(c, g.sending(c)), headers: g.headers, watch: addressOf(g.watch), ticket: g.ticket,
		origin: c.originAddress(g.islands), lines: int32(g.lines()),
		words: int32(headerWords(g.Ranks)), relay: int32(g.islands.index()), commits: commits, islandOf: tableOf(g.islands.of),
	}
	p.call.receives = c.kind.hasParcels()
	if c.kind.isNormal() {
		p.sent = c.routing().Sent.Address()
	}
	if s := &c.scatter; c.kind == routeKind {
		p.expertCounts, p.topkIdx, p.salt = s.ExpertCounts.Address(), s.Tokens.TopKIdx.Address(), uint64(c.rows.salt)
	}
	return p
}

func (g *gpuPacker) writeHeaders(c *call, commits bool) error {
	g.ticket++
	return g.run(c, "write_headers", 1, unsafe.Pointer(g.headerParams(c, commits)))
}

func (g *gpuPacker) readHeaders(c *call, commits bool) error {
	return g.run(c, "read_headers", 1, unsafe.Pointer(g.headerParams(c, commits)))
}

func (g *gpuPacker) published() headers {
	return headers{slices.Clone(g.watch.headers[:2*g.Ranks*headerWords(g.Ranks)]), g.Ranks}
}

func (g *gpuPacker) seeHeaders(c *call) (h headers, seen bool, err error) {
	if seen, err = g.awaitTicket(&g.watch.ticket, c.stream); seen {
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
	pulse := addressOf(&g.watch.pulses[rank])
	return g.device.Do(func() error {
		return g.jobs["end_pulse"].Launch(cuda.Launch{Blocks: 1, Threads: 1, Stream: stream}, unsafe.Pointer(&pulse))
	})
}

func (g *gpuPacker) breakBuffer()            { g.record.timedOut.Store(1) }
func (g *gpuPacker) sever()                  { g.watch.severed.Store(1) }
func (g *gpuPacker) drop(rank int)           { g.watch.dropped[rank].Store(1) }
func (g *gpuPacker) isDropped(rank int) bool { return g.watch.dropped[rank].Load() != 0 }

func (g *gpuPacker) watchHeaders()         {} // writing them has
func (g *gpuPacker) pulse(line int) uint64 { return g.watch.pulses[line].Load() }

func (g *gpuPacker) torn() *headers {
	if g.watch.torn.Load() == 0 {
		return nil
	}
	h := g.published()
	return &h
}

func (g *gpuPacker) packTokens(c *call, outbox *tensor.View) error {
	if c.cargo != nil {
		return g.packCargo(c, outbox)
	}
	parcel := c.parcel()
	return g.run(c, "pack_"+c.format.family(), g.blocks, unsafe.Pointer(&packing[dispatchParams]{
		dispatch: dispatchParamsOf(c, g.sending(c)),
		parcels:  outbox.Address(), parcelBytes: parcel.bytes, rowsAt: parcel.rowsAt, islands: g.islands.count(),
	}))
}

func (g *gpuPacker) relayTokens(c *call, inbox *tensor.View) error {
	if c.cargo != nil {
		return g.relayCargo(c, inbox)
	}
	p := dispatchParamsOf(c, g.sending(c))
	if c.format == FP8PackedExponents {
		p.casting.format = FP8PowersOfTwo // the receivers pack the scales
	}
	return g.forGuests(c, inbox, &p.call, &p.x, &p.topkIdx, func() error {
		return g.run(c, "relay_"+c.format.family(), g.blocks, unsafe.Pointer(&p))
	})
}

// forGuests points a dispatch's parameters at each guest's parcel in turn, and sends it on.
func (g *gpuPacker) forGuests(c *call, inbox *tensor.View, common *callParams, x, topkIdx *uint64, send func() error) (err error) {
	parcel := c.parcel()
	for i := 0; i < len(g.islands.guests) && err == nil; i++ {
		common.rank, common.tokens, *topkIdx = int32(g.islands.guests[i]), common.capacity, inbox.Address()+uint64(i*parcel.bytes)
		*x = *topkIdx + uint64(parcel.rowsAt)
		err = send()
	}
	return err
}

func (g *gpuPacker) returnParams(c *call, parcels uint64) *returnParams {
	p := &returnParams{
		combine: combineParamsOf(c, g.sending(c)), parcels: parcels, parcelBytes: c.shape.seatBytes(),
		guests: len(g.islands.guests) - 1, seats: tableOf(g.islands.seats),
	}
	order := g.islands.returningParcels()
	for rank, island := range g.islands.of {
		p.parcelOf[rank] = uint8(order[island] + 1)
	}
	return p
}

func (g *gpuPacker) seatRows(c *call) error {
	p := g.returnParams(c, 0)
	p.combine.call.memories = g.tables.relays
	return g.run(c, "seat_rows", g.blocks, unsafe.Pointer(p))
}

func (g *gpuPacker) packSeats(c *call, outbox *tensor.View) error {
	return g.run(c, "pack_seats", g.blocks, unsafe.Pointer(g.returnParams(c, outbox.Address())))
}

func (g *gpuPacker) unpackRows(c *call, inbox *tensor.View) error {
	return g.run(c, "unpack_rows", g.blocks, unsafe.Pointer(g.returnParams(c, inbox.Address())))
}

func (g *gpuPacker) numberForIslands(c *call) error {
	s := &c.scatter
	return g.run(c, "number_for_islands", 1, unsafe.Pointer(&numberingParams{
		inRank: s.InRank.Address(), positions: s.Routing.Positions.Address(), sent: s.Sent.Address(),
		pitch: int32(g.Ranks), tokens: int32(c.shape.Tokens), ranks: int32(g.Ranks), places: int32(g.islands.count()),
		table: tableOf(g.islands.of),
	}))
}

func (g *gpuPacker) numberForNeighbours(c *call) error {
	return g.run(c, "number_for_neighbours", 1, unsafe.Pointer(&numberingParams{
		inRank: c.packed.Address() + uint64(c.usedSlotBytes()), positions: c.scatter.Routing.Positions.Address(),
		pitch: int32(c.packed.Size(-1)), tokens: int32(c.shape.Tokens), places: int32(len(g.islands.neighbours)),
		table: tableOf(g.islands.neighbours),
	}))
}

// overIslands describes a job on stacks. These take as many SMs as the rings do, each with twice the blocks.
func (g *gpuPacker) overIslands(c *call, s stacks) (shared streamParams, p stacksParams, blocks int) {
	shared = g.streamParams(c, g.sending(c))
	shared.call.ranks = int32(g.islands.count())
	p.slots, p.slotBytes = s.slots.Address(), s.slotBytes
	for island, start := range s.starts {
		p.starts[island] = int32(start)
	}
	return shared, p, min(max(1, 2*c.sms()), g.blocks)
}

func (g *gpuPacker) stackTokens(c *call, s stacks) error {
	shared, stacks, blocks := g.overIslands(c, s)
	return g.run(c, "stack_tokens", blocks, unsafe.Pointer(&stackParams{
		scatter: scatterParamsOf(c, shared), stacks: stacks, inRank: c.scatter.InRank.Address(),
	}))
}

func (g *gpuPacker) sumStacks(c *call, s stacks) error {
	shared, stacks, blocks := g.overIslands(c, s)
	return g.run(c, "sum_stacks", blocks, unsafe.Pointer(&sumParams{gather: gatherParamsOf(c, shared), stacks: stacks}))
}
