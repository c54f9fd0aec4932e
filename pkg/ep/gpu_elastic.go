package ep

import (
	"cmp"
	"errors"
	"maps"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The parameters of the kernels in kernels/elastic.
type (
	handleParams struct {
		expertIDs          uint64 `cuda:"i64*"` // [tokens][topk]: a copy of this rank's topk_idx
		sources            uint64 `cuda:"int*"` // see handle.cuh
		ends, counts       uint64 `cuda:"int*"` // [local experts]
		sourceEnds         uint64 `cuda:"int*"` // [groups]: the tokens from the ranks of each group, and of those before it
		arrivals           uint64 `cuda:"int*"` // how many rows of sources are in use
		dispatchID         uint64 `cuda:"int*"` // invalidDispatchID if the dispatch failed
		forwardedExpertIDs uint64 `cuda:"int*"` // across islands, [return region][capacity][topk]: the topk_idx of the forwarded ranks
		sourceRows         int32
	}

	hostCountsParams struct {
		totals uint64 `cuda:"int*"` // the first is -1 if the call has failed
		done   uint64 `cuda:"u64*"`
		ticket uint64
	}

	payloadParams struct {
		scales, weights                 uint64 `cuda:"const u32*"` // either may be null
		scaleRowStride, scaleWordStride int
		valueBytes, scaleWords, topk    int32 // of a row as it travels
		casts                           bool  // from BF16 to FP8, which makes the scales
	}

	outputsParams struct {
		values                          uint64 `cuda:"u8*"`
		scales                          uint64 `cuda:"u32*"`
		scaleRowStride, scaleWordStride int
		topkIdx                         uint64 `cuda:"i64*"`
		weights                         uint64 `cuda:"u32*"`
		rows                            int32
	}

	elasticDispatchParams struct {
		call                     callParams       `cuda:"Call"`
		x                        uint64           `cuda:"const u8*"`
		topkIdx                  uint64           `cuda:"const i64*"`
		casting                  payloadParams    `cuda:"Payload"`
		outputs                  outputsParams    `cuda:"Outputs"`
		handle                   handleParams     `cuda:"Handle"`
		hostCounts               hostCountsParams `cuda:"HostCounts"`
		cumulativeCounts         uint64           `cuda:"int*"`
		alignment, groups, nonce int32
		expands, zeroesGaps      bool
		places                   bool      // the rows, or else leaves that to the next launch
		repeats                  bool      // an earlier dispatch, whose handle it only reads
		groupOf                  rankTable // for the handle's sourceEnds
		returnRegionOf           rankTable // of each rank that this one forwards for; 0 for the others
	}

	elasticCombineParams struct {
		call                             callParams   `cuda:"Call"`
		x                                uint64       `cuda:"const u8*"`
		weights                          uint64       `cuda:"const u32*"` // laid out like recv_topk_weights; null unless they go back or weigh the rows
		biases                           [2]uint64    `cuda:"const u8*"`
		out                              uint64       `cuda:"u8*"`
		outWeights                       uint64       `cuda:"u32*"`
		handle                           handleParams `cuda:"Handle"`
		messages                         uint64       `cuda:"u8*"` // null on one island
		rows                             int32        // of x
		forwardedRanks                   int32
		expanded, weighs, returnsWeights bool
		bySlot                           bool // a rank returns its rows unsummed
		byIsland                         bool // a forwarder adds up its island's partial sums
		byRank                           bool // partial sums are added in the order of their ranks or islands
		sums                             bool // or else only waits, on a few SMs, for a launch on all of them that continues the call
		crosses                          bool // between islands
		islandOf                         rankTable
		// When sending, each rank's return region. When packing, each message's return region. When summing, the message
		// that has each rank's rows.
		table rankTable
	}

	barrierParams struct {
		call       callParams       `cuda:"Call"`
		hostCounts hostCountsParams `cuda:"HostCounts"`
	}
)

var (
	elasticProgram          = programOf("elastic/elastic.cu", blockThreads, 2, false)
	elasticInternodeProgram = programOf("elastic/internode.cu", blockThreads, 2, false)

	loadedElasticKernels, loadedElasticInternodeKernels jit.Memo[int, map[string]cuda.Kernel]
)

func (g *gpuBackend) prepareElastic() (err error) {
	g.elastic, err = loadKernels(&loadedElasticKernels, elasticProgram, g.device, "elastic_dispatch", "elastic_combine", "barrier")
	return err
}

func (g *gpuPacker) prepareElastic() error {
	jobs, err := loadKernels(&loadedElasticInternodeKernels, elasticInternodeProgram, g.device, "pack_payload", "forward_payload", "stage_partials", "pack_partials")
	g.jobs = maps.Clone(g.jobs) // which other buffers share
	maps.Copy(g.jobs, jobs)
	return cmp.Or(err, g.gpuBackend.prepareElastic())
}

// placesBytes holds each rank's address and token count, and the Places of an elastic dispatch. No launch takes more
// than it does for one rank with all the experts.
func placesBytes(ranks, experts int) int { return 12*ranks + 4*(ranks+2)*(experts/ranks+1) }

func (g *gpuBackend) handleParams(c *call) handleParams {
	h, at := c.handle(), g.islands.recordOf(c.shape)
	word := func(offset int) uint64 { return h.Record.Address() + uint64(4*offset) }
	p := handleParams{
		expertIDs: h.ExpertIDs.Address(), ends: word(0), counts: word(at.countsAt), sourceEnds: word(at.sourceEndsAt),
		arrivals: word(at.arrivalsAt), dispatchID: word(at.dispatchIDAt),
	}
	if h.Sources.Present() {
		p.sources, p.sourceRows = h.Sources.Address(), int32(h.Sources.Size(-2))
	}
	if g.islands.count() > 1 {
		p.forwardedExpertIDs = word(at.forwardedExpertIDsAt)
	}
	return p
}

// hostCountsParams takes a new ticket if the host will wait for this launch.
func (g *gpuBackend) hostCountsParams(c *call, receives bool) hostCountsParams {
	if !c.reportsCounts || !receives {
		return hostCountsParams{}
	}
	g.ticket++
	return hostCountsParams{totals: addressOf(&g.routed.totals), done: addressOf(&g.routed.done), ticket: g.ticket}
}

func (g *gpuBackend) elasticDispatchParams(c *call, common callParams) elasticDispatchParams {
	d, t, out := c.elasticDispatch, &c.elasticDispatch.Tokens, &c.elasticDispatch.Received
	groupOf, groups := g.islands.groups(d.Hybrid)
	common.parts = int32(c.rows.parts())
	return elasticDispatchParams{
		call: common, x: t.Values.Address(), topkIdx: t.TopKIdx.Address(),
		casting: payloadParams{
			scales: t.Scales.Address(), weights: t.TopKWeights.Address(),
			scaleRowStride: t.Scales.Stride(-2), scaleWordStride: t.Scales.Stride(-1),
			valueBytes: int32(c.rows.rowBytes), scaleWords: int32(c.rows.scaleWords), topk: int32(c.shape.TopK), casts: d.CastFP8,
		},
		outputs: outputsParams{
			values: out.Values.Address(), scales: out.Scales.Address(),
			scaleRowStride: out.Scales.Stride(-2), scaleWordStride: out.Scales.Stride(-1),
			topkIdx: out.TopKIdx.Address(), weights: out.TopKWeights.Address(), rows: int32(out.Values.Size(-2)),
		},
		handle: g.handleParams(c), hostCounts: g.hostCountsParams(c, common.receives), cumulativeCounts: d.CumulativeCounts.Address(),
		alignment: int32(d.Alignment), groups: int32(groups), nonce: int32(c.rows.nonce),
		expands: d.Expands, zeroesGaps: d.ZeroesGaps && d.Expands, repeats: d.Repeats,
		groupOf: tableOf(groupOf), returnRegionOf: tableOf(g.islands.forwardedRegions()),
	}
}

func (g *gpuBackend) elasticCombineParams(c *call, common callParams, messages *tensor.View, table []int) *elasticCombineParams {
	r := c.elasticCombine
	return &elasticCombineParams{
		call: common, x: r.Results.Values.Address(), weights: r.Results.TopKWeights.Address(),
		biases: [2]uint64{r.Biases[0].Address(), r.Biases[1].Address()}, out: r.Sums.Values.Address(), outWeights: r.Sums.TopKWeights.Address(),
		handle: g.handleParams(c), messages: messages.Address(), rows: int32(r.Results.Values.Size(-2)), forwardedRanks: int32(len(g.islands.forwardedRanks)),
		expanded: r.Expanded, weighs: r.Weighs, returnsWeights: c.reduction.weights, bySlot: c.reduction.bySlot, byIsland: c.reduction.byIsland,
		byRank: r.ByRank, crosses: g.islands.count() > 1, islandOf: tableOf(g.islands.of), table: tableOf(table),
	}
}

// blocksFor follows an elastic call's hint.
func (g *gpuBackend) blocksFor(c *call) int { return min(cmp.Or(c.sms(), g.blocks), g.blocks) }

func (g *gpuBackend) launchElastic(c *call, common callParams, launch cuda.Launch) error {
	if g.elastic == nil {
		return errors.New("the buffer has not been prepared for elastic calls")
	}
	if c.kind == barrierKind {
		launch.Blocks = 1
		return g.elastic["barrier"].Launch(launch, unsafe.Pointer(&barrierParams{call: common, hostCounts: g.hostCountsParams(c, true)}))
	}
	// The SMs that a call is given send and wait. It then takes all of them for a moment, to copy or sum what has come.
	// The others are for other streams until then, so no later kernel should come early and sit on them.
	if few := g.blocksFor(c); !c.continues && (c.reportsCounts || few < g.blocks && g.islands.count() == 1) {
		first, waiting := launch, common
		first.Blocks, waiting.admitsNextKernel = few, common.admitsNextKernel && few == g.blocks
		if err := g.launchElasticStep(c, waiting, first, false); err != nil || c.reportsCounts || !common.receives {
			return err
		}
		common.continues = true
	}
	common.continues = common.continues || c.continues
	common.sends = common.sends && !common.continues
	return g.launchElasticStep(c, common, launch, true)
}

func (g *gpuBackend) launchElasticStep(c *call, common callParams, launch cuda.Launch, completes bool) error {
	if c.kind == elasticCombineKind {
		p := g.elasticCombineParams(c, common, &c.packed, g.islands.messagesOfRanks())
		p.sums = completes
		return g.elastic["elastic_combine"].Launch(launch, unsafe.Pointer(p))
	}
	p := g.elasticDispatchParams(c, common)
	p.places, launch.SharedBytes = completes, placesBytes(g.Ranks, c.shape.Experts)
	return g.elastic["elastic_dispatch"].Launch(launch, unsafe.Pointer(&p))
}

func (g *gpuPacker) packPayload(c *call, sendBuffer *tensor.View) error {
	message := c.message()
	return g.run(c, "pack_payload", g.blocksFor(c), unsafe.Pointer(&packing[elasticDispatchParams]{
		dispatch: g.elasticDispatchParams(c, g.sending(c)),
		messages: sendBuffer.Address(), messageBytes: message.bytes, rowsAt: message.rowsAt, islands: g.islands.count(),
	}))
}

func (g *gpuPacker) forwardPayload(c *call, receiveBuffer *tensor.View) error {
	p := g.elasticDispatchParams(c, g.sending(c))
	return g.forEachForwardedRank(c, receiveBuffer, &p.call, &p.x, &p.topkIdx, func() error {
		return g.run(c, "forward_payload", g.blocksFor(c), unsafe.Pointer(&p))
	})
}

func (g *gpuPacker) stagePartials(c *call) error {
	p := g.elasticCombineParams(c, g.sending(c), &tensor.View{}, g.islands.returnRegions)
	p.call.memories = g.tables.forwarders
	return g.run(c, "stage_partials", g.blocksFor(c), unsafe.Pointer(p))
}

func (g *gpuPacker) packPartials(c *call, sendBuffer *tensor.View) error {
	return g.run(c, "pack_partials", g.blocksFor(c), unsafe.Pointer(g.elasticCombineParams(c, g.sending(c), sendBuffer, g.islands.messageRegions())))
}
