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

// The parameters of normal mode's kernels.
type (
	layoutParams struct {
		topkIdx                                uint64 `cuda:"const i64*"`
		inRank                                 uint64 `cuda:"bool*"`
		rankCounts, islandCounts, expertCounts uint64 `cuda:"int*"` // the second is optional
		faults                                 uint64 `cuda:"Faults*"`
		tokens, topk, ranks, islands, experts  int32
		islandOf                               rankTable
	}

	routingParams struct {
		ends        uint64 `cuda:"int*"` // [sources][sources]: in each column, the rows received from sources 0 to i
		dispatchID  uint64 `cuda:"int*"` // from dispatch_id_to_store, for the routing call's number plus the buffer's nonce
		positions   uint64 `cuda:"int*"` // [tokens][ranks]: the token's index among those that go to the rank, or -1
		sources     int32
		firstExpert int32     // of this rank
		forwarders  rankTable // the rank whose tokens include each source's
	}

	streamParams struct {
		call    callParams    `cuda:"Call"`
		rings   ringLayout    // all zeros outside normal mode
		routing routingParams `cuda:"Routing"`
	}

	routeParams struct {
		streamParams
		inRank        uint64 `cuda:"const bool*"`
		topkIdx       uint64 `cuda:"const i64*"`
		expertCounts  uint64 `cuda:"const int*"`
		sent          uint64 `cuda:"int*"` // to each rank
		totals        uint64 `cuda:"int*"` // in mapped host memory: the rows received, then each local expert's tokens
		mostTokens    uint64 `cuda:"int*"` // also mapped: of any rank, or -1 if the call has a fault
		done          uint64 `cuda:"u64*"` // also mapped; gets the ticket once the totals are there
		ticket, nonce uint64
	}

	normalDispatchParams struct {
		streamParams
		x                               uint64 `cuda:"const u8*"`
		xScales                         uint64 `cuda:"const u32*"`
		scaleRowStride, scaleWordStride int
		topkIdx                         uint64 `cuda:"const i64*"`
		topkWeights                     uint64 `cuda:"const float*"`
		rows                            uint64 `cuda:"u8*"`
		rowScales                       uint64 `cuda:"u32*"`
		rowExperts                      uint64 `cuda:"i64*"`
		rowWeights                      uint64 `cuda:"float*"`
		sourceTokens                    uint64 `cuda:"int*"`
		rowCapacity, scaleWords         int32
		packedBytes                     int32 // for a forwarder: x has this many bytes for each token, which start with a whole slot
		casts                           bool  // x is BF16 and travels as FP8
	}

	normalCombineParams struct {
		streamParams
		rows                   uint64    `cuda:"const u8*"`
		rowWeights             uint64    `cuda:"const float*"`
		biases                 [2]uint64 `cuda:"const u8*"`
		out, outWeights        uint64    `cuda:"u8*"`
		outPitch, weightsPitch int32     // in bytes
		rowCapacity            int32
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
	return loadKernels(&loadedNormalKernels, normalProgram, device, "layout", "route", "normal_dispatch", "normal_dispatch_packed", "normal_combine")
}

func (g *gpuBackend) countDestinations(c *Destinations, stream cuda.Stream) error {
	kernels, err := loadNormalKernels(g.device)
	if err != nil {
		return err
	}
	p := layoutParams{
		topkIdx: c.TopKIdx.Address(), inRank: c.InRank.Address(), rankCounts: c.RankCounts.Address(),
		expertCounts: c.ExpertCounts.Address(), islandCounts: c.IslandCounts.Address(), faults: addressOf(g.record),
		tokens: int32(c.TopKIdx.Size(-2)), topk: int32(c.TopKIdx.Size(-1)), ranks: int32(g.Ranks), experts: int32(c.Experts),
		islands: int32(g.islands.count()), islandOf: tableOf(g.islands.of),
	}
	launch := cuda.Launch{Blocks: 1, Threads: normalThreads, SharedBytes: sharedBytes(g.Ranks, c.Experts), Stream: stream}
	return g.device.Do(func() error { return kernels["layout"].Launch(launch, unsafe.Pointer(&p)) })
}

// streamBlocks follows the hint as far as every peer still has a warp and all the blocks can be resident.
func (g *gpuBackend) streamBlocks(hint int) (int, error) {
	const sideWarps = normalThreads / 32 / 2
	ranks := len(g.islands.localPeers)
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
		call: common, rings: c.rows.rings,
		routing: routingParams{
			ends: routing.Ends.Address(), dispatchID: routing.DispatchID.Address(), positions: routing.Positions.Address(),
			sources: int32(g.Ranks), firstExpert: int32(g.Rank * c.shape.LocalExperts()), forwarders: tableOf(g.islands.forwarders),
		},
	}
}

func normalDispatchParamsOf(c *call, shared streamParams) normalDispatchParams {
	s, t, r := &c.normalDispatch, &c.normalDispatch.Tokens, &c.normalDispatch.Received
	p := normalDispatchParams{
		streamParams: shared, x: t.Values.Address(), xScales: t.Scales.Address(),
		scaleRowStride: t.Scales.Stride(-2), scaleWordStride: t.Scales.Stride(-1),
		topkIdx: t.TopKIdx.Address(), topkWeights: t.TopKWeights.Address(),
		rows: r.Values.Address(), rowScales: r.Scales.Address(), rowExperts: r.TopKIdx.Address(),
		rowWeights: r.TopKWeights.Address(), sourceTokens: s.SourceTokens.Address(),
		rowCapacity: int32(r.Values.Size(-2)), scaleWords: int32(c.rows.scaleWords), casts: s.CastFP8,
	}
	if c.packed.Present() {
		p.x, p.packedBytes = c.packed.Address(), int32(c.packed.Size(-1))
	}
	return p
}

func normalCombineParamsOf(c *call, shared streamParams) normalCombineParams {
	r, sums := &c.normalCombine, &c.normalCombine.Sums
	return normalCombineParams{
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
	common.memories, common.writers = g.tables.localPeers, g.tables.localPeerRanks
	common.rank, common.ranks = int32(g.islands.index()), int32(len(g.islands.localPeers))
	shared := g.streamParams(c, common)

	switch s := &c.normalDispatch; c.kind {
	case routeKind:
		launch.Blocks = 1
		g.ticket++
		return g.normal["route"].Launch(launch, unsafe.Pointer(&routeParams{
			streamParams: shared, inRank: s.InRank.Address(), topkIdx: s.Tokens.TopKIdx.Address(),
			expertCounts: s.ExpertCounts.Address(), sent: s.Sent.Address(),
			totals: addressOf(&g.routed.totals), mostTokens: addressOf(&g.routed.mostTokens), done: addressOf(&g.routed.done),
			ticket: g.ticket, nonce: uint64(c.rows.nonce),
		}))
	case normalDispatchKind:
		p := normalDispatchParamsOf(c, shared)
		if c.packed.Present() {
			return g.normal["normal_dispatch_packed"].Launch(launch, unsafe.Pointer(&p))
		}
		return g.normal["normal_dispatch"].Launch(launch, unsafe.Pointer(&p))
	}
	p := normalCombineParamsOf(c, shared)
	return g.normal["normal_combine"].Launch(launch, unsafe.Pointer(&p))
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
