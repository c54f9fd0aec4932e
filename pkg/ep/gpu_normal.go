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
		topKIdx, inRank, rankCounts, expertCounts, faults uint64
		tokens, topK, ranks, experts                      int32
	}

	streamParams struct {
		callParams
		ringLayout
		ends, origin, positions uint64
	}

	routeParams struct {
		streamParams
		inRank, expertCounts, sent, totals, done, ticket, salt uint64
	}

	scatterParams struct {
		streamParams
		x, xScales                                            uint64
		scaleRowStride, scaleWordStride                       int
		topKIdx, topKWeights                                  uint64
		rows, rowScales, rowExperts, rowWeights, sourceTokens uint64
		rowCapacity, scaleWords                               int32
		casts                                                 bool
	}

	gatherParams struct {
		streamParams
		rows, rowWeights uint64
		biases           [2]uint64
		out, outWeights  uint64
		rowCapacity      int32
	}
)

// totalsRecord is where routing leaves the rows received, and then each local expert's tokens.
type totalsRecord struct {
	done   atomic.Uint64 // the ticket of the launch that wrote them
	totals [1 + MaxExperts]int32
}

// A warp spends much of each row in a fence, so a call needs as many warps as its few SMs can hold.
const normalThreads = 1024

type normalKernels struct{ layout, route, scatter, gather cuda.Kernel }

var (
	normalProgram       = programOf("exchange/normal.cu", normalThreads, 1)
	loadedNormalKernels jit.Memo[int, normalKernels]
)

func loadNormalKernels(device *cuda.Device) (normalKernels, error) {
	return loadedNormalKernels.Get(device.Ordinal, func() (normalKernels, error) {
		k, err := normalProgram.Load(device, sharedBytes(MaxRanks, MaxExperts), "moego_layout", "moego_route", "moego_scatter", "moego_gather")
		if err != nil {
			return normalKernels{}, err
		}
		return normalKernels{k[0], k[1], k[2], k[3]}, nil
	})
}

func (g *gpuBackend) countChoices(c *Choices, stream cuda.Stream) error {
	kernels, err := loadNormalKernels(g.device)
	if err != nil {
		return err
	}
	p := layoutParams{
		topKIdx: c.TopKIdx.Address(), inRank: c.InRank.Address(), rankCounts: c.RankCounts.Address(),
		expertCounts: c.ExpertCounts.Address(), faults: uint64(uintptr(unsafe.Pointer(g.record))),
		tokens: int32(c.TopKIdx.Size(-2)), topK: int32(c.TopKIdx.Size(-1)), ranks: int32(g.Ranks), experts: int32(c.Experts),
	}
	launch := cuda.Launch{Blocks: 1, Threads: normalThreads, SharedBytes: sharedBytes(g.Ranks, c.Experts), Stream: stream}
	return g.device.Do(func() error { return kernels.layout.Launch(launch, unsafe.Pointer(&p)) })
}

// streamBlocks follows the hint as far as every peer still has a warp and all the blocks can be resident.
func (g *gpuBackend) streamBlocks(hint int) (int, error) {
	const sideWarps = normalThreads / 32 / 2
	least := tensor.CeilDiv(g.Ranks, sideWarps)
	if least > g.blocks {
		return 0, fmt.Errorf("normal mode needs %d SMs for each of %d ranks, but so many share this GPU that each has %d", least, g.Ranks, g.blocks)
	}
	return min(max(hint, least), g.blocks), nil
}

func (g *gpuBackend) launchNormal(c *call, common callParams, launch cuda.Launch) (err error) {
	s, routing := &c.scatter, &c.scatter.Routing
	if c.kind == gatherKind {
		routing = &c.gather.Routing
	}
	if launch.Blocks, err = g.streamBlocks(max(s.SMs, c.gather.SMs)); err != nil {
		return err
	}
	// These calls are long and leave most SMs to other streams, so no later kernel should come early and sit on those.
	launch.Threads, launch.Dependent, common.admitsNextKernel = normalThreads, false, false
	common.rowBytes, common.continues = c.rows.rowBytes, c.continues
	shared := streamParams{common, c.rows.rings, routing.Ends.Address(), routing.Origin.Address(), routing.Positions.Address()}

	switch c.kind {
	case routeKind:
		launch.Blocks = 1
		g.ticket++
		return g.normal.route.Launch(launch, unsafe.Pointer(&routeParams{
			shared, s.InRank.Address(), s.ExpertCounts.Address(), s.Sent.Address(),
			uint64(uintptr(unsafe.Pointer(&g.routed.totals))), uint64(uintptr(unsafe.Pointer(&g.routed.done))), g.ticket, uint64(c.rows.salt),
		}))
	case scatterKind:
		t, r := &s.Tokens, &s.Received
		return g.normal.scatter.Launch(launch, unsafe.Pointer(&scatterParams{
			streamParams: shared, x: t.Values.Address(), xScales: t.Scales.Address(),
			scaleRowStride: t.Scales.Stride(-2), scaleWordStride: t.Scales.Stride(-1),
			topKIdx: t.TopKIdx.Address(), topKWeights: t.TopKWeights.Address(),
			rows: r.Values.Address(), rowScales: r.Scales.Address(), rowExperts: r.TopKIdx.Address(),
			rowWeights: r.TopKWeights.Address(), sourceTokens: s.SourceTokens.Address(),
			rowCapacity: int32(r.Values.Size(-2)), scaleWords: int32(c.rows.scaleWords), casts: s.CastFP8,
		}))
	}
	r := &c.gather
	return g.normal.gather.Launch(launch, unsafe.Pointer(&gatherParams{
		streamParams: shared, rows: r.Results.Values.Address(), rowWeights: r.Results.TopKWeights.Address(),
		biases: [2]uint64{r.Biases[0].Address(), r.Biases[1].Address()},
		out:    r.Sums.Values.Address(), outWeights: r.Sums.TopKWeights.Address(), rowCapacity: int32(r.Results.Values.Size(-2)),
	}))
}

// totals needs no deadline of its own: the kernel that it waits for has one. It polls memory, since polling the driver
// holds up other threads' launches, and asks the driver only whether the GPU has failed.
func (g *gpuBackend) totals(c *call) ([]int32, error) {
	for start := time.Now(); time.Since(start) < sliceTime; {
		if g.routed.done.Load() == g.ticket {
			return slices.Clone(g.routed.totals[:1+c.shape.LocalExperts()]), nil
		}
	}
	return nil, g.device.Do(c.stream.Err)
}
