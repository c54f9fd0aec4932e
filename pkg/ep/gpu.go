package ep

import (
	"errors"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/peer"
)

// The twins of the structs in kernels/exchange.
type (
	callParams struct {
		memories, ownMemory, faults, waitCycles uint64
		timeoutNs                               int64
		firstArea, areaBytes                    int
		layout
		rank, ranks                             int32
		capacity, hidden, experts, topK, tokens int32
		localExperts, parts                     int32
		sends, receives, admitsNextKernel       bool
		continues                               bool
		signature                               signature
	}

	dispatchParams struct {
		callParams
		x, topKIdx                                           uint64
		rows, scales                                         uint64
		scalePitch, scaleWords                               int
		counts, cumulativeCounts, sourceTokens, runs, routes uint64
		globalScale                                          uint64
		format                                               Format
	}

	combineParams struct {
		callParams
		x, topKIdx, topKWeights, out, routes uint64
	}
)

const (
	blockThreads = 512
	maxBlocks    = stateBytes/8 - 1 // each has a word of the state
)

// Two blocks fit an SM, so that the next call can be set up while this one runs.
var program = programOf("exchange/low_latency.cu", blockThreads, 2)

func programOf(file string, threads, blocksPerSM int) jit.Program {
	return jit.Program{File: file, Constants: map[string]any{
		"THREADS": threads, "BLOCKS_PER_SM": blocksPerSM, "MAX_BLOCKS": maxBlocks, "PART_CHANNELS": partChannels,
		"SIGNATURE_FIELDS": signatureFields, "ORIGIN_FIELD": originField, "REFUSAL_KIND": refusalKind, "BAD_EXPERT_SIGNAL": badExpertSignal,
		"DISPATCH_PARAMS_BYTES": unsafe.Sizeof(dispatchParams{}), "COMBINE_PARAMS_BYTES": unsafe.Sizeof(combineParams{}),
		"LAYOUT_PARAMS_BYTES": unsafe.Sizeof(layoutParams{}), "ROUTE_PARAMS_BYTES": unsafe.Sizeof(routeParams{}),
		"SCATTER_PARAMS_BYTES": unsafe.Sizeof(scatterParams{}), "GATHER_PARAMS_BYTES": unsafe.Sizeof(gatherParams{}),
	}}
}

type exchangeKernels struct{ dispatchBF16, dispatchFP8, dispatchNVFP4, combine, refuse cuda.Kernel }

var loadedKernels jit.Memo[int, exchangeKernels]

// sharedBytes holds each rank's address and token count, and a word for each rank and expert.
func sharedBytes(ranks, experts int) int { return 16*ranks + 4*experts }

type gpuBackend struct {
	Config
	areas   areas
	device  *cuda.Device
	kernels exchangeKernels
	memory  *peer.GPUMemory
	table   cuda.Memory // of the ranks' addresses
	record  *faults
	normal  normalKernels
	routed  *totalsRecord
	ticket  uint64 // of the last routing

	blocks     int
	ownsGPU    bool
	lastStream cuda.Stream
}

// newGPUBackend loads and allocates everything now: later, either could have to wait for a kernel that waits for us.
func newGPUBackend(config Config, areas areas, bytes int) (backend, error) {
	device, err := cuda.Get(int(config.Device))
	if err != nil {
		return nil, err
	}
	g := &gpuBackend{Config: config, areas: areas, device: device}
	g.kernels, err = loadedKernels.Get(device.Ordinal, func() (exchangeKernels, error) {
		k, err := program.Load(device, sharedBytes(MaxRanks, MaxExperts),
			"moego_dispatch_bf16", "moego_dispatch_fp8", "moego_dispatch_nvfp4", "moego_combine", "moego_refuse")
		if err != nil {
			return exchangeKernels{}, err
		}
		return exchangeKernels{k[0], k[1], k[2], k[3], k[4]}, nil
	})
	if err == nil && config.RingBytes > 0 {
		g.normal, err = loadNormalKernels(device)
	}
	if err != nil {
		return nil, err
	}
	err = device.SetUp(func() (err error) {
		if g.memory, err = peer.NewGPUMemory(device, bytes); err != nil {
			return err
		}
		if g.table, err = cuda.Allocate(8 * config.Ranks); err != nil {
			return err
		}
		if g.routed, err = cuda.AllocateMapped[totalsRecord](); err != nil {
			return err
		}
		g.record, err = cuda.AllocateMapped[faults]()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, g.close())
	}
	return g, nil
}

func (g *gpuBackend) offer() peer.Offer { return g.memory.Offer }
func (g *gpuBackend) faults() *faults   { return g.record }

func (g *gpuBackend) attach(offers []peer.Offer) error {
	sharers := 0
	for _, offer := range offers {
		if offer.GPU == g.device.UUID {
			sharers++
		}
	}
	// Blocks wait for each other, so those of all the ranks on this GPU must be resident together.
	// For the same reason such ranks admit no later kernel early: it would sit on the SMs that a peer needs.
	g.blocks, g.ownsGPU = max(1, min(maxBlocks, g.device.SMs/sharers)), sharers == 1
	return g.device.SetUp(func() error {
		if err := g.memory.Attach(offers); err != nil {
			return err
		}
		return g.table.Write(g.memory.Ranks)
	})
}

func (g *gpuBackend) start(c *call, split bool) (received bool, err error) {
	return !split, g.device.Do(func() (err error) {
		if split || c.kind == refusalKind {
			// No peer waits for a call that is only being captured, so there is nothing to refuse.
			if c.capture, err = c.stream.Capture(); err != nil || c.capture != 0 && c.kind == refusalKind {
				return err
			}
		}
		// Calls count on running one after another, whichever streams they come on.
		if err := c.stream.Follow(g.lastStream); err != nil {
			return err
		}
		g.lastStream = c.stream
		return g.launch(c, true, !split)
	})
}

func (g *gpuBackend) finish(c *call) (received bool, err error) {
	return true, g.device.Do(func() error { return g.launch(c, false, true) })
}

func (g *gpuBackend) abandoned(c *call) (abandoned bool, err error) {
	if c.capture != 0 {
		err = g.device.Do(func() error {
			capture, err := c.stream.Capture()
			abandoned = capture != c.capture
			return err
		})
	}
	return abandoned, err
}

func (g *gpuBackend) launch(c *call, sends, receives bool) error {
	s := c.shape
	common := callParams{
		memories: uint64(g.table), ownMemory: uint64(g.memory.Offer.Address), faults: uint64(uintptr(unsafe.Pointer(g.record))),
		timeoutNs: g.Timeout.Nanoseconds(), firstArea: g.areas.start(0), areaBytes: g.areas.areaBytes, layout: c.layout,
		rank: int32(g.Rank), ranks: int32(s.Ranks), capacity: int32(s.Capacity), hidden: int32(s.Hidden),
		experts: int32(s.Experts), topK: int32(s.TopK), tokens: int32(s.Tokens),
		localExperts: int32(s.LocalExperts()), parts: int32(s.parts()),
		sends: sends, receives: receives, admitsNextKernel: g.ownsGPU, signature: c.signature(),
	}
	launch := cuda.Launch{
		Blocks: g.blocks, Threads: blockThreads, SharedBytes: sharedBytes(s.Ranks, s.Experts),
		Dependent: g.ownsGPU, Stream: c.stream,
	}
	switch c.kind {
	case routeKind, scatterKind, gatherKind:
		return g.launchNormal(c, common, launch)
	case dispatchKind:
		t, d, kernel := &c.tokens, &c.delivery, g.kernels.dispatchFP8
		if c.format == BF16 {
			kernel = g.kernels.dispatchBF16
		} else if c.format.isNVFP4() {
			kernel = g.kernels.dispatchNVFP4
		}
		common.waitCycles = t.WaitTimes.Address()
		return kernel.Launch(launch, unsafe.Pointer(&dispatchParams{
			callParams: common, x: t.X.Address(), topKIdx: t.TopKIdx.Address(),
			rows: d.Rows.Address(), scales: d.Scales.Address(), scalePitch: s.ScalePitch(), scaleWords: s.ScaleWords(c.format),
			counts: d.Counts.Address(), cumulativeCounts: t.CumulativeCounts.Address(), sourceTokens: d.SourceTokens.Address(),
			runs: d.Runs.Address(), routes: d.Routes.Address(), globalScale: t.GlobalScale.Address(), format: c.format,
		}))
	case combineKind:
		r := &c.results
		common.waitCycles = r.WaitTimes.Address()
		return g.kernels.combine.Launch(launch, unsafe.Pointer(&combineParams{
			callParams: common, x: r.X.Address(), topKIdx: r.TopKIdx.Address(), topKWeights: r.TopKWeights.Address(),
			out: r.Out.Address(), routes: r.Routes.Address(),
		}))
	}
	return g.kernels.refuse.Launch(launch, unsafe.Pointer(&common))
}

func (g *gpuBackend) orderAfterLastCall(stream cuda.Stream) error {
	return g.device.Do(func() error { return stream.Follow(g.lastStream) })
}

func (g *gpuBackend) synchronize() error { return g.device.Do(cuda.Synchronize) }

func (g *gpuBackend) close() error {
	return g.device.SetUp(func() error {
		err := cuda.Synchronize()
		if g.memory != nil {
			err = errors.Join(err, g.memory.Close())
		}
		if g.table != 0 {
			err = errors.Join(err, g.table.Free())
		}
		if g.routed != nil {
			err = errors.Join(err, cuda.FreeMapped(g.routed))
		}
		if g.record != nil {
			err = errors.Join(err, cuda.FreeMapped(g.record))
		}
		return err
	})
}
