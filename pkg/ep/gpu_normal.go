package ep

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The twins of the structs in route.cuh, scatter.cuh and gather.cuh.
type (
	layoutParams struct {
		topKIdx, inRank, rankCounts, islandCounts, expertCounts, faults uint64
		tokens, topK, ranks, islands, experts                           int32
		islandOf                                                        rankTable
	}

	streamParams struct {
		callParams
		ringLayout
		ends, origin, positions uint64
		sources, firstExpert    int32
		relays                  rankTable
	}

	routeParams struct {
		streamParams
		inRank, topKIdx, expertCounts, sent, totals, mostTokens, done, ticket, salt uint64
	}

	scatterParams struct {
		streamParams
		x, xScales                                            uint64
		scaleRowStride, scaleWordStride                       int
		topKIdx, topKWeights                                  uint64
		rows, rowScales, rowExperts, rowWeights, sourceTokens uint64
		rowCapacity, scaleWords, packedBytes                  int32
		casts                                                 bool
	}

	gatherParams struct {
		streamParams
		rows, rowWeights                    uint64
		biases                              [2]uint64
		out, outWeights                     uint64
		outPitch, weightsPitch, rowCapacity int32
	}
)

// totalsRecord is where routing leaves the rows received, and then each local expert's tokens.
type totalsRecord struct {
	done       atomic.Uint64 // the ticket of the launch that wrote them
	totals     [1 + MaxExperts]int32
	mostTokens int32 // on any rank
}

// A warp spends much of each row in a fence, so a call needs as many warps as its few SMs can hold.
const normalThreads = 1024

var (
	normalProgram       = programOf("exchange/normal.cu", normalThreads, 1, true)
	loadedNormalKernels jit.Memo[int, map[string]cuda.Kernel]
)

func loadNormalKernels(device *cuda.Device) (map[string]cuda.Kernel, error) {
	return loadKernels(&loadedNormalKernels, normalProgram, device, "layout", "route", "scatter", "scatter_packed", "gather")
}

func (g *gpuBackend) countChoices(c *Choices, stream cuda.Stream) error {
	kernels, err := loadNormalKernels(g.device)
	if err != nil {
		return err
	}
	p := layoutParams{
		topKIdx: c.TopKIdx.Address(), inRank: c.InRank.Address(), rankCounts: c.RankCounts.Address(),
		expertCounts: c.ExpertCounts.Address(), islandCounts: c.IslandCounts.Address(), faults: addressOf(g.record),
		tokens: int32(c.TopKIdx.Size(-2)), topK: int32(c.TopKIdx.Size(-1)), ranks: int32(g.Ranks), experts: int32(c.Experts),
		islands: int32(g.islands.count()), islandOf: tableOf(g.islands.of),
	}
	launch := cuda.Launch{Blocks: 1, Threads: normalThreads, SharedBytes: sharedBytes(g.Ranks, c.Experts), Stream: stream}
	return g.device.Do(func() error { return kernels["layout"].Launch(launch, unsafe.Pointer(&p)) })
}

// streamBlocks follows the hint as far as every peer still has a warp and all the blocks can be resident.
func (g *gpuBackend) streamBlocks(hint int) (int, error) {
	const sideWarps = normalThreads / 32 / 2
	ranks := len(g.islands.neighbours)
	least := tensor.CeilDiv(ranks, sideWarps)
	if least > g.blocks {
		return 0, fmt.Errorf("normal mode needs %d SMs for each of %d ranks, but so many share this GPU that each has %d", least, ranks, g.blocks)
	}
	return min(max(hint, least), g.blocks), nil
}

func (g *gpuBackend) streamParams(c *call, common callParams) streamParams {
	routing := c.routing()
	common.rowBytes, common.continues = c.rows.rowBytes, c.continues
	return streamParams{
		common, c.rows.rings, routing.Ends.Address(), routing.Origin.Address(), routing.Positions.Address(),
		int32(g.Ranks), int32(g.Rank * c.shape.LocalExperts()), tableOf(g.islands.relays),
	}
}

func scatterParamsOf(c *call, shared streamParams) scatterParams {
	s, t, r := &c.scatter, &c.scatter.Tokens, &c.scatter.Received
	p := scatterParams{
		streamParams: shared, x: t.Values.Address(), xScales: t.Scales.Address(),
		scaleRowStride: t.Scales.Stride(-2), scaleWordStride: t.Scales.Stride(-1),
		topKIdx: t.TopKIdx.Address(), topKWeights: t.TopKWeights.Address(),
		rows: r.Values.Address(), rowScales: r.Scales.Address(), rowExperts: r.TopKIdx.Address(),
		rowWeights: r.TopKWeights.Address(), sourceTokens: s.SourceTokens.Address(),
		rowCapacity: int32(r.Values.Size(-2)), scaleWords: int32(c.rows.scaleWords), casts: s.CastFP8,
	}
	if c.packed.Present() {
		p.x, p.packedBytes = c.packed.Address(), int32(c.packed.Size(-1))
	}
	return p
}

func gatherParamsOf(c *call, shared streamParams) gatherParams {
	r, sums := &c.gather, &c.gather.Sums
	return gatherParams{
		streamParams: shared, rows: r.Results.Values.Address(), rowWeights: r.Results.TopKWeights.Address(),
		biases: [2]uint64{r.Biases[0].Address(), r.Biases[1].Address()}, out: sums.Values.Address(), outWeights: sums.TopKWeights.Address(),
		outPitch: int32(2 * sums.Values.Stride(-2)), weightsPitch: int32(4 * sums.TopKWeights.Stride(-2)),
		rowCapacity: int32(r.Results.Values.Size(-2)),
	}
}

func (g *gpuBackend) launchNormal(c *call, common callParams, launch cuda.Launch) (err error) {
	if launch.Blocks, err = g.streamBlocks(c.sms()); err != nil {
		return err
	}
	// These calls are long and leave most SMs to other streams, so no later kernel should come early and sit on those.
	launch.Threads, launch.Dependent, common.admitsNextKernel = normalThreads, false, false
	common.memories, common.writers = g.tables.neighbours, g.tables.neighbourRanks
	common.rank, common.ranks = int32(g.islands.index()), int32(len(g.islands.neighbours))
	shared := g.streamParams(c, common)

	switch s := &c.scatter; c.kind {
	case routeKind:
		launch.Blocks = 1
		g.ticket++
		return g.normal["route"].Launch(launch, unsafe.Pointer(&routeParams{
			shared, s.InRank.Address(), s.Tokens.TopKIdx.Address(), s.ExpertCounts.Address(), s.Sent.Address(),
			addressOf(&g.routed.totals), addressOf(&g.routed.mostTokens), addressOf(&g.routed.done), g.ticket, uint64(c.rows.salt),
		}))
	case scatterKind:
		p := scatterParamsOf(c, shared)
		if c.packed.Present() {
			return g.normal["scatter_packed"].Launch(launch, unsafe.Pointer(&p))
		}
		return g.normal["scatter"].Launch(launch, unsafe.Pointer(&p))
	}
	p := gatherParamsOf(c, shared)
	return g.normal["gather"].Launch(launch, unsafe.Pointer(&p))
}

func (g *gpuBackend) mostTokens() int { return int(g.routed.mostTokens) }

func (g *gpuBackend) totals(c *call) ([]int32, error) {
	if done, err := g.awaitTicket(&g.routed.done, c.stream); !done {
		return nil, err
	}
	return slices.Clone(g.routed.totals[:1+c.shape.LocalExperts()]), nil
}

// awaitTicket waits a short while, and needs no deadline of its own: what it waits for has one. It polls memory, since
// polling the driver holds up other threads' launches, and asks the driver only whether the GPU has failed.
func (g *gpuBackend) awaitTicket(done *atomic.Uint64, stream cuda.Stream) (bool, error) {
	for start := time.Now(); time.Since(start) < sliceTime; {
		if done.Load() == g.ticket {
			return true, nil
		}
	}
	return false, g.device.Do(stream.Err)
}
