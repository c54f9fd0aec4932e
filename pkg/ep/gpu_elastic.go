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

// The twins of the structs in kernels/elastic.
type (
	handleParams struct {
		choices, sources, ends, counts, sourceEnds, arrivals, origin, seated uint64
		sourceRows                                                           int32
	}

	tallyParams struct{ totals, done, ticket uint64 }

	cargoParams struct {
		scales, weights                 uint64
		scaleRowStride, scaleWordStride int
		valueBytes, scaleWords, topK    int32
		casts                           bool
	}

	landingParams struct {
		values, scales                  uint64
		scaleRowStride, scaleWordStride int
		topKIdx, weights                uint64
		rows                            int32
	}

	elasticDispatchParams struct {
		callParams
		x, topKIdx                           uint64
		cargo                                cargoParams
		landing                              landingParams
		handle                               handleParams
		tally                                tallyParams
		cumulativeCounts                     uint64
		alignment, groups, salt              int32
		expands, zeroesGaps, places, repeats bool
		groupOf, seatOf                      rankTable
	}

	elasticCombineParams struct {
		callParams
		x, weights                                                                uint64
		biases                                                                    [2]uint64
		out, outWeights                                                           uint64
		handle                                                                    handleParams
		parcels                                                                   uint64
		rows, guests                                                              int32
		expanded, weighs, returnsWeights, bySlot, byIsland, byRank, sums, crosses bool
		islandOf, table                                                           rankTable
	}

	barrierParams struct {
		callParams
		tally tallyParams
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
	return tallyParams{addressOf(&g.routed.totals), addressOf(&g.routed.done), g.ticket}
}

func (g *gpuBackend) cargoParams(c *call, common callParams) elasticDispatchParams {
	d, t, out := c.cargo, &c.cargo.Tokens, &c.cargo.Received
	groupOf, groups := g.islands.groups(d.Hybrid)
	common.parts = int32(c.rows.parts())
	return elasticDispatchParams{
		callParams: common, x: t.Values.Address(), topKIdx: t.TopKIdx.Address(),
		cargo: cargoParams{
			t.Scales.Address(), t.TopKWeights.Address(), t.Scales.Stride(-2), t.Scales.Stride(-1),
			int32(c.rows.rowBytes), int32(c.rows.scaleWords), int32(c.shape.TopK), d.CastFP8,
		},
		landing: landingParams{
			out.Values.Address(), out.Scales.Address(), out.Scales.Stride(-2), out.Scales.Stride(-1),
			out.TopKIdx.Address(), out.TopKWeights.Address(), int32(out.Values.Size(-2)),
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
		callParams: common, x: r.Results.Values.Address(), weights: r.Results.TopKWeights.Address(),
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
		return g.elastic["barrier"].Launch(launch, unsafe.Pointer(&barrierParams{common, g.tallyParams(c, true)}))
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
		g.cargoParams(c, g.sending(c)), outbox.Address(), parcel.bytes, parcel.rowsAt, g.islands.count(),
	}))
}

func (g *gpuPacker) relayCargo(c *call, inbox *tensor.View) error {
	p := g.cargoParams(c, g.sending(c))
	return g.forGuests(c, inbox, &p.callParams, &p.x, &p.topKIdx, func() error {
		return g.run(c, "relay_cargo", g.blocksFor(c), unsafe.Pointer(&p))
	})
}

func (g *gpuPacker) seatShares(c *call) error {
	p := g.sharesParams(c, g.sending(c), &tensor.View{}, g.islands.seats)
	p.memories = g.tables.relays
	return g.run(c, "seat_shares", g.blocksFor(c), unsafe.Pointer(p))
}

func (g *gpuPacker) packShares(c *call, outbox *tensor.View) error {
	return g.run(c, "pack_shares", g.blocksFor(c), unsafe.Pointer(g.sharesParams(c, g.sending(c), outbox, g.islands.parcelSeats())))
}
