package gpu

import (
	"sync/atomic"
	"unsafe"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// kernelStructs has every struct that the exchange's kernels share with the host.
var kernelStructs = jit.Structs{
	"State": protocol.State{}, "Mask": protocol.Mask{}, "Faults": protocol.Faults{}, "Islands": islandTables{},
	"HostCounts": hostCounts{}, "Watch": protocol.Watch{}, "DispatchParams": dispatchParams{}, "CombineParams": combineParams{},
	"ProgressParams": progressParams{}, "MaskParams": maskParams{}, "DestinationsParams": destinationsParams{},
	"HeaderParams": headerParams{}, "StagingParams": stagingParams{}, "Trace": (*trace)(nil),
}

// divisor has 2^63 over its value, rounded up.
type divisor struct{ value, low, high uint32 }

func divisorOf(value int) divisor {
	multiplier := (1<<63-1)/uint64(max(value, 1)) + 1
	return divisor{uint32(value), uint32(multiplier), uint32(multiplier >> 32)}
}

// callParams is what every kernel of a call is given.
type callParams struct {
	memories       uint64 `cuda:"u8* const*"` // of the call's ranks; null for those that this one cannot map
	ownMemory      uint64 `cuda:"u8*"`
	faults         uint64 `cuda:"Faults*"`
	waitCycles     uint64 `cuda:"i64*"`
	maskIfAny      uint64 `cuda:"Mask*"` // null unless the call may leave ranks out
	islands        uint64 `cuda:"const Islands*"`
	stagedPartials uint64 `cuda:"u8*"` // of a combine whose map is direct

	// The call's ranks may be only this island's, or be reached through forwarders. A rank that a wait gives up on is
	// known by its rank in the whole group.
	groupMemories        uint64 `cuda:"u8* const*"`
	writers              uint64 `cuda:"const u8*"` // the rank that writes each sender's signals here
	groupRank, groupSize int32
	timeoutNs            int64

	firstArea, areaBytes int
	senderRegionBytes    int // between senders, where each has areas of its own; otherwise 0
	protocol.SlotLayout
	rank, ranks                             int32
	capacity, hidden, experts, topk, tokens int32
	localExperts, parts                     int32
	sends, receives                         bool
	completes                               bool // or else it only waits, for a launch on all SMs that continues the call
	continues                               bool // the launch before has posted this call's signature, and counted the call
	admitsNextKernel                        bool
	signature                               protocol.Signature

	// byRanks is the whole group's.
	byRanks, byCapacity, byTopk, byLocalExperts, byParts, byStrips divisor `cuda:"Divisor"`
}

type rowFormatParams struct {
	globalScale            uint64 `cuda:"const float*"`
	format                 protocol.Format
	valueBytes, scaleWords int32
	weights                int32 // top-k, or 0 if there are none
}

type rowsParams struct {
	values                                             uint64 `cuda:"u8*"`
	scales, weights                                    uint64 `cuda:"u32*"`
	topkIdx                                            uint64 `cuda:"i64*"`
	scaleMatrixStride, scaleRowStride, scaleWordStride int
	count                                              int32 // of the rows of one matrix
	pitch                                              int32 // in bytes
	weightsPitch                                       int32 // in words, of a combine's sums
}

type handleParams struct {
	protocol.Arrays[uint64]
	routeCount, sourceEndsPitch int32
}

// ringParams has the sources and the tokens that a launch takes, which across islands are those of one round.
type ringParams struct {
	protocol.RingLayout
	sourceOrder                        uint64 `cuda:"const u8*"`
	firstSource, endSource, firstToken int32
	byDepth                            divisor `cuda:"Divisor"`
}

// hostCounts lies in mapped host memory.
type hostCounts struct {
	done       atomic.Uint64 // the ticket of the launch that wrote the rest
	totals     [1 + protocol.MaxExperts]int32
	mostTokens int32
	callNumber uint64
	tagsAgree  bool
}

type dispatchParams struct {
	call              callParams      `cuda:"Call"`
	row               rowFormatParams `cuda:"RowFormat"`
	tokens, received  rowsParams      `cuda:"Rows"`
	handle            handleParams    `cuda:"Handle"`
	rings             ringParams      `cuda:"RingLayout"`
	inRank            uint64          `cuda:"const bool*"` // this and the next are for routing through the rings
	expertCounts      uint64          `cuda:"const int*"`
	cumulativeCounts  uint64          `cuda:"int*"`
	hostCounts        uint64          `cuda:"HostCounts*"` // null if the host will not wait for this launch
	ticket, nonce     uint64
	alignment, groups int32
	tag               int32 // 0 if the call has none
	expands           bool  // to a row for each expert of a token
	zeroesGaps        bool
	repeats           bool // it has the handle of an earlier dispatch, which it does not change
}

type combineParams struct {
	call                                    callParams   `cuda:"Call"`
	results, sums                           rowsParams   `cuda:"Rows"`
	handle                                  handleParams `cuda:"Handle"`
	rings                                   ringParams   `cuda:"RingLayout"`
	topkIdx                                 uint64       `cuda:"const i64*"` // this and the next come with padded rows
	topkWeights                             uint64       `cuda:"const float*"`
	biases                                  [2]uint64    `cuda:"const u8*"`
	messages                                uint64       `cuda:"u8*"` // across islands
	messageTokens                           int32        // that each of those has room for
	returnSlots                             int32        // of a token
	expanded, bySlot, byIsland              bool
	returnsWeights, weighs, sumsInRankOrder bool
}

type progressParams struct {
	combine         combineParams
	signals         uint64 `cuda:"const int*"` // [local experts][tiles]
	tileRows, tiles int32
	finished        int32 // a signal's value once its tile is finished
	counts          bool  // a signal only rises, so a higher value is a mistake
}

type destinationsParams struct {
	topkIdx                                uint64 `cuda:"const i64*"`
	inRank                                 uint64 `cuda:"bool*"`
	rankCounts, islandCounts, expertCounts uint64 `cuda:"int*"` // the second is optional
	faults                                 uint64 `cuda:"Faults*"`
	islands                                uint64 `cuda:"const Islands*"`
	tokens, topk, ranks, experts           int32
}

func addressOf[T any](mapped *T) uint64 { return uint64(uintptr(unsafe.Pointer(mapped))) }

func (g *backend) callParams(c *protocol.Call, sends, receives bool) callParams {
	s, mask, islands := &c.Shape, uint64(0), &g.tables.slotIslands
	if c.Flow == protocol.Rings {
		islands = &g.tables.islands
	}
	if c.HeedsMask(&g.Config) {
		mask = onGPU(g, &g.tables.mask)
	}
	return callParams{
		memories: onGPU(g, &g.tables.memories), ownMemory: g.Address(), faults: addressOf(g.Faults()), waitCycles: c.WaitTimes.Address(),
		maskIfAny: mask, islands: onGPU(g, islands), stagedPartials: staged(c, c.Messages.PartialsAt),
		groupMemories: onGPU(g, &g.tables.memories), writers: onGPU(g, &g.tables.writers), groupRank: int32(g.Rank), groupSize: int32(g.Ranks),
		timeoutNs: g.Timeout.Nanoseconds(), firstArea: protocol.StateBytes, areaBytes: g.areas.AreaBytes,
		senderRegionBytes: g.areas.SenderRegionBytes, SlotLayout: c.Slots,
		rank: int32(g.Rank), ranks: int32(s.Ranks), capacity: int32(s.Capacity), hidden: int32(s.Hidden),
		experts: int32(s.Experts), topk: int32(s.TopK), tokens: int32(s.Tokens),
		localExperts: int32(s.LocalExperts()), parts: int32(c.Row.Parts),
		sends: sends, receives: receives, completes: true, continues: c.Continues, admitsNextKernel: g.ownsGPU,
		signature: c.Signature(), byRanks: divisorOf(s.Ranks), byCapacity: divisorOf(s.Capacity), byTopk: divisorOf(s.TopK),
		byLocalExperts: divisorOf(s.LocalExperts()), byParts: divisorOf(c.Row.Parts),
		byStrips: divisorOf(tensor.CeilDiv(s.Hidden, protocol.StripChannels)),
	}
}

func rowsParamsOf(r *protocol.Rows, count, pitch int) rowsParams {
	return rowsParams{
		values: r.Values.Address(), scales: r.Scales.Address(), weights: r.TopKWeights.Address(), topkIdx: r.TopKIdx.Address(),
		scaleMatrixStride: r.Scales.Stride(-3), scaleRowStride: r.Scales.Stride(-2), scaleWordStride: r.Scales.Stride(-1),
		count: int32(count), pitch: int32(pitch), weightsPitch: int32(r.TopKWeights.Stride(-2)),
	}
}

func pitchOf(v *tensor.View) int { return v.Stride(-2) * v.DType.Bytes() }

func addressIn(v *tensor.View, first, _ int) uint64 { return v.Address() + uint64(4*first) }

func (g *backend) handleParams(c *protocol.Call) handleParams {
	p := handleParams{sourceEndsPitch: 1}
	p.Arrays, _ = protocol.ArraysOf(c, len(g.slotIslands.ForwardedRanks), addressIn)
	if c.Flow == protocol.Rings {
		p.sourceEndsPitch = int32(g.Ranks)
	} else if p.Routes != 0 {
		p.routeCount = int32(c.Handle.Arrivals)
	}
	return p
}

func (g *backend) ringParams(c *protocol.Call) ringParams {
	if c.Rings.Depth == 0 {
		return ringParams{RingLayout: c.Rings}
	}
	p := ringParams{RingLayout: c.Rings, endSource: int32(g.Ranks), byDepth: divisorOf(int(c.Rings.Depth))}
	if c.Flow == protocol.Slots {
		return p
	}
	orders := &g.tables.sourceOrders[c.Operation]
	p.sourceOrder = onGPU(g, &orders.small)
	if c.Compacted.IsLarge {
		p.sourceOrder = onGPU(g, &orders.large)
	}
	if r := c.Round; r != nil {
		p.firstSource, p.endSource, p.firstToken = int32(r.FirstSource), int32(r.EndSource), int32(r.FirstToken)
	}
	return p
}

func (g *backend) dispatchParams(c *protocol.Call, common *callParams) dispatchParams {
	p := dispatchParams{
		call: *common,
		row: rowFormatParams{
			globalScale: c.GlobalScale.Address(), format: c.Format, valueBytes: int32(c.Row.ValueBytes), scaleWords: int32(c.Row.ScaleWords),
		},
		tokens: rowsParamsOf(&c.In, c.Shape.Tokens, pitchOf(&c.In.Values)), received: rowsParamsOf(&c.Out, c.Room, c.Row.ValueBytes),
		handle: g.handleParams(c), rings: g.ringParams(c),
		inRank: c.InRank.Address(), expertCounts: c.ExpertCounts.Address(), cumulativeCounts: c.CumulativeCounts.Address(),
		nonce: uint64(c.Nonce), alignment: int32(c.Handle.Alignment), groups: int32(g.islands.Groups(c.Hybrid)), tag: int32(c.Tag),
		expands: c.IsExpanded(), zeroesGaps: c.ZeroesGaps && c.IsExpanded(), repeats: c.HasHandle(),
	}
	if c.In.TopKWeights.Present() {
		p.row.weights = int32(c.Shape.TopK)
	}
	return p
}

// reportCounts has a launch write what it counts where the host can wait for it.
func (g *backend) reportCounts(p *dispatchParams) {
	g.ticket++
	p.hostCounts, p.ticket = addressOf(&g.mapped.counts), g.ticket
}

func (g *backend) combineParams(c *protocol.Call, common *callParams) combineParams {
	partials, messageTokens := c.Partials(), 0
	if c.Messages.Tokens != nil {
		messageTokens = c.Messages.Tokens[g.Rank]
	}
	return combineParams{
		call:    *common,
		results: rowsParamsOf(&c.In, c.ResultRows(), c.Row.ValueBytes), sums: rowsParamsOf(&c.Out, c.Shape.Tokens, pitchOf(&c.Out.Values)),
		handle: g.handleParams(c), rings: g.ringParams(c), topkIdx: c.In.TopKIdx.Address(), topkWeights: c.In.TopKWeights.Address(),
		biases:   [2]uint64{c.Biases[0].Address(), c.Biases[1].Address()},
		messages: staged(c, c.Messages.Rows.ReceiveAt), messageTokens: int32(messageTokens),
		returnSlots: int32(partials.ReturnSlots(c.Shape)), expanded: c.IsExpanded(),
		bySlot: partials.BySlot, byIsland: partials.ByIsland, returnsWeights: partials.Weights,
		weighs: c.Reduction.Weighs, sumsInRankOrder: c.Reduction.InRankOrder,
	}
}
