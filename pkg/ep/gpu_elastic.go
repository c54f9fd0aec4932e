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
		choices      uint64 `cuda:"i64*"` // [tokens][topk]: a copy of this rank's topk_idx
		sources      uint64 `cuda:"int*"` // see handle.cuh
		ends, counts uint64 `cuda:"int*"` // [local experts]
		sourceEnds   uint64 `cuda:"int*"` // [groups]: the tokens from the ranks of each group, and of those before it
		arrivals     uint64 `cuda:"int*"` // how many rows of sources are in use
		origin       uint64 `cuda:"int*"` // kVoidOrigin if the dispatch failed
		seated       uint64 `cuda:"int*"` // across islands, [return region][capacity][topk]: the topk_idx of the forwarded ranks
		sourceRows   int32
	}

	tallyParams struct {
		totals uint64 `cuda:"int*"` // the first is -1 if the call has failed
		done   uint64 `cuda:"u64*"`
		ticket uint64
	}

	cargoParams struct {
		scales, weights                 uint64 `cuda:"const u32*"` // either may be null
		scaleRowStride, scaleWordStride int
		valueBytes, scaleWords, topk    int32 // of a row as it travels
		casts                           bool  // from BF16 to FP8, which makes the scales
	}

	landingParams struct {
		values                          uint64 `cuda:"u8*"`
		scales                          uint64 `cuda:"u32*"`
		scaleRowStride, scaleWordStride int
		topkIdx                         uint64 `cuda:"i64*"`
		weights                         uint64 `cuda:"u32*"`
		rows                            int32
	}

	elasticDispatchParams struct {
		call                    callParams    `cuda:"Call"`
		x                       uint64        `cuda:"const u8*"`
		topkIdx                 uint64        `cuda:"const i64*"`
		casting                 cargoParams   `cuda:"Cargo"`
		landing                 landingParams `cuda:"Landing"`
		handle                  handleParams  `cuda:"Handle"`
		tally                   tallyParams   `cuda:"Tally"`
		cumulativeCounts        uint64        `cuda:"int*"`
		alignment, groups, salt int32
		expands, zeroesGaps     bool
		places                  bool      // the rows, or else leaves that to the next launch
		repeats                 bool      // an earlier dispatch, whose handle it only reads
		groupOf                 rankTable // for the handle's sourceEnds
		seatOf                  rankTable // of each rank that this one forwards for; 0 for the others
	}

	elasticCombineParams struct {
		call                             callParams   `cuda:"Call"`
		x                                uint64       `cuda:"const u8*"`
		weights                          uint64       `cuda:"const u32*"` // laid out like recv_topk_weights; null unless they go back or weigh the rows
		biases                           [2]uint64    `cuda:"const u8*"`
		out                              uint64       `cuda:"u8*"`
		outWeights                       uint64       `cuda:"u32*"`
		handle                           handleParams `cuda:"Handle"`
		parcels                          uint64       `cuda:"u8*"` // null on one island
		rows                             int32        // of x
		guests                           int32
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
		call  callParams  `cuda:"Call"`
		tally tallyParams `cuda:"Tally"`
	}
)

var (
	elasticProgram      = programOf("elastic/elastic.cu", blockThreads, 2, false)
	elasticRelayProgram = programOf("elastic/relay.cu", blockThreads, 2, false)

	loadedElasticKernels, loadedElasticRelayKernels jit.Memo[int, map[string]cuda.Kernel]
)

func (g *gpuBackend) prepareElastic() (err error) {
	g.elastic, err = loadKernels(&loadedElasticKernels, elasticProgram, g.device, "elastic_dispatch", "elastic_combine", "barrier")
	return err
}

func (g *gpuPacker) prepareElastic() error {
	jobs, err := loadKernels(&loadedElasticRelayKernels, elasticRelayProgram, g.device, "pack_cargo", "relay_cargo", "seat_shares", "pack_shares")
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
		choices: h.Choices.Address(), ends: word(0), counts: word(at.countsAt), sourceEnds: word(at.sourceEndsAt),
		arrivals: word(at.arrivalsAt), origin: word(at.originAt),
	}
	if h.Sources.Present() {
		p.sources, p.sourceRows = h.Sources.Address(), int32(h.Sources.Size(-2))
	}
	if g.islands.count() > 1 {
		p.seated = word(at.seatedAt)
	}
	return p
}

// tallyParams takes a new ticket if the host will wait for this launch.
func (g *gpuBackend) tallyParams(c *call, receives bool) tallyParams {
	if !c.tallies || !receives {
		return tallyParams{}
	}
	g.ticket++
	return tallyParams{totals: addressOf(&g.routed.totals), done: addressOf(&g.routed.done), ticket: g.ticket}
}

func (g *gpuBackend) cargoParams(c *call, common callParams) elasticDispatchParams {
	d, t, out := c.cargo, &c.cargo.Tokens, &c.cargo.Received
	groupOf, groups := g.islands.groups(d.Hybrid)
	common.parts = int32(c.rows.parts())
	return elasticDispatchParams{
		call: common, x: t.Values.Address(), topkIdx: t.TopKIdx.Address(),
		casting: cargoParams{
			scales: t.Scales.Address(), weights: t.TopKWeights.Address(),
			scaleRowStride: t.Scales.Stride(-2), scaleWordStride: t.Scales.Stride(-1),
			valueBytes: int32(c.rows.rowBytes), scaleWords: int32(c.rows.scaleWords), topk: int32(c.shape.TopK), casts: d.CastFP8,
		},
		landing: landingParams{
			values: out.Values.Address(), scales: out.Scales.Address(),
			scaleRowStride: out.Scales.Stride(-2), scaleWordStride: out.Scales.Stride(-1),
			topkIdx: out.TopKIdx.Address(), weights: out.TopKWeights.Address(), rows: int32(out.Values.Size(-2)),
		},
		handle: g.handleParams(c), tally: g.tallyParams(c, common.receives), cumulativeCounts: d.CumulativeCounts.Address(),
		alignment: int32(d.Alignment), groups: int32(groups), salt: int32(c.rows.salt),
		expands: d.Expands, zeroesGaps: d.ZeroesGaps && d.Expands, repeats: d.Repeats,
		groupOf: tableOf(groupOf), seatOf: tableOf(g.islands.guestSeats()),
	}
}

func (g *gpuBackend) sharesParams(c *call, common callParams, parcels *tensor.View, table []int) *elasticCombineParams {
	r := c.shares
	return &elasticCombineParams{
		call: common, x: r.Results.Values.Address(), weights: r.Results.TopKWeights.Address(),
		biases: [2]uint64{r.Biases[0].Address(), r.Biases[1].Address()}, out: r.Sums.Values.Address(), outWeights: r.Sums.TopKWeights.Address(),
		handle: g.handleParams(c), parcels: parcels.Address(), rows: int32(r.Results.Values.Size(-2)), guests: int32(len(g.islands.guests)),
		expanded: r.Expanded, weighs: r.Weighs, returnsWeights: c.sharing.weights, bySlot: c.sharing.bySlot, byIsland: c.sharing.byIsland,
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
		return g.elastic["barrier"].Launch(launch, unsafe.Pointer(&barrierParams{call: common, tally: g.tallyParams(c, true)}))
	}
	// The SMs that a call is given send and wait. It then takes all of them for a moment, to copy or sum what has come.
	// The others are for other streams until then, so no later kernel should come early and sit on them.
	if few := g.blocksFor(c); !c.continues && (c.tallies || few < g.blocks && g.islands.count() == 1) {
		first, waiting := launch, common
		first.Blocks, waiting.admitsNextKernel = few, common.admitsNextKernel && few == g.blocks
		if err := g.launchElasticStep(c, waiting, first, false); err != nil || c.tallies || !common.receives {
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
		p := g.sharesParams(c, common, &c.packed, g.islands.parcelsOfRanks())
		p.sums = completes
		return g.elastic["elastic_combine"].Launch(launch, unsafe.Pointer(p))
	}
	p := g.cargoParams(c, common)
	p.places, launch.SharedBytes = completes, placesBytes(g.Ranks, c.shape.Experts)
	return g.elastic["elastic_dispatch"].Launch(launch, unsafe.Pointer(&p))
}

func (g *gpuPacker) packCargo(c *call, outbox *tensor.View) error {
	parcel := c.parcel()
	return g.run(c, "pack_cargo", g.blocksFor(c), unsafe.Pointer(&packing[elasticDispatchParams]{
		dispatch: g.cargoParams(c, g.sending(c)),
		parcels:  outbox.Address(), parcelBytes: parcel.bytes, rowsAt: parcel.rowsAt, islands: g.islands.count(),
	}))
}

func (g *gpuPacker) relayCargo(c *call, inbox *tensor.View) error {
	p := g.cargoParams(c, g.sending(c))
	return g.forGuests(c, inbox, &p.call, &p.x, &p.topkIdx, func() error {
		return g.run(c, "relay_cargo", g.blocksFor(c), unsafe.Pointer(&p))
	})
}

func (g *gpuPacker) seatShares(c *call) error {
	p := g.sharesParams(c, g.sending(c), &tensor.View{}, g.islands.seats)
	p.call.memories = g.tables.relays
	return g.run(c, "seat_shares", g.blocksFor(c), unsafe.Pointer(p))
}

func (g *gpuPacker) packShares(c *call, outbox *tensor.View) error {
	return g.run(c, "pack_shares", g.blocksFor(c), unsafe.Pointer(g.sharesParams(c, g.sending(c), outbox, g.islands.parcelSeats())))
}
