package ep

import (
	"cmp"
	"errors"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/peer"
)

type gpuBackend struct {
	Config
	islands *islands
	areas   areas
	device  *cuda.Device
	kernels map[string]cuda.Kernel
	memory  *peer.GPUMemory
	mask    cuda.Memory
	table   cuda.Memory
	// The addresses of the lists in the table. The first three list memories: each rank's or 0, that of its forwarder
	// here, and each local peer's. The other two list ranks: each rank's forwarder here, and the local peers.
	tables          struct{ ranks, forwarders, localPeers, forwarderRanks, localPeerRanks uint64 }
	record          *faults
	normal, elastic map[string]cuda.Kernel
	routed          *totalsRecord
	ticket          uint64 // of the last launch that the host waits for

	blocks  int
	ownsGPU bool
	order   callOrder
}

// newGPUBackend loads and allocates everything now: later, either could have to wait for a kernel that waits for us.
func newGPUBackend(config Config, islands *islands, areas areas, bytes int) (backend, error) {
	device, err := cuda.Get(int(config.Device))
	if err != nil {
		return nil, err
	}
	g := &gpuBackend{Config: config, islands: islands, areas: areas, device: device}
	g.kernels, err = loadLowLatencyKernels(device, config.Shrinks)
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
		if g.mask, err = cuda.Allocate(int(unsafe.Sizeof(mask{}))); err != nil {
			return err
		}
		if g.table, err = cuda.Allocate(5 * 8 * config.Ranks); err != nil {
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

func (g *gpuBackend) offer() peer.Offer  { return g.memory.Offer }
func (g *gpuBackend) faults() *faults    { return g.record }
func (g *gpuBackend) settled(*call) bool { return false }
func (g *gpuBackend) address() uint64    { return uint64(g.memory.Offer.Address) }

// hasBeenReset cannot wait for a stream that is being captured. A capture follows a sync, so it need not.
func (g *gpuBackend) hasBeenReset(stream cuda.Stream) (reset bool, err error) {
	err = g.device.SetUp(func() error {
		if capture, err := stream.Capture(); err != nil {
			return err
		} else if capture != 0 {
			stream = 0
		}
		broken, err := g.memory.Offer.Address.Read(stream)
		reset = broken == 0 && err == nil
		return err
	})
	return reset, err
}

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
		var localPeers, forwarders, localPeerRanks, forwarderRanks []uint64
		for _, rank := range g.islands.localPeers {
			localPeers, localPeerRanks = append(localPeers, g.memory.Ranks[rank]), append(localPeerRanks, uint64(rank))
		}
		for _, forwarder := range g.islands.forwarders {
			forwarders, forwarderRanks = append(forwarders, localPeers[forwarder]), append(forwarderRanks, localPeerRanks[forwarder])
		}
		var words []uint64
		add := func(list []uint64) uint64 {
			words = append(words, list...)
			return uint64(g.table) + uint64(8*(len(words)-len(list)))
		}
		t := &g.tables
		t.ranks, t.forwarders, t.localPeers, t.forwarderRanks, t.localPeerRanks = add(g.memory.Ranks), add(forwarders), add(localPeers), add(forwarderRanks), add(localPeerRanks)
		return g.table.Write(words)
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
		if err := g.followFor(c); err != nil {
			return err
		}
		return g.launch(c, true, !split)
	})
}

func (g *gpuBackend) followFor(c *call) error {
	if c.ordered {
		return g.order.record(c.stream)
	}
	return g.order.follow(c.stream)
}

func (g *gpuBackend) finish(c *call) (received bool, err error) {
	return true, g.device.Do(func() error {
		if err := g.order.follow(c.stream); err != nil { // the mask may have been read on another stream meanwhile
			return err
		}
		return g.launch(c, false, true)
	})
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

func (g *gpuBackend) callParams(c *call, sends, receives bool) callParams {
	s, mask := c.shape, uint64(0)
	if c.leavesOutRanks(&g.Config) {
		mask = uint64(g.mask)
	}
	return callParams{
		memories: g.tables.ranks, ownMemory: g.address(), faults: addressOf(g.record), waitCycles: c.waitTimes().Address(), maskIfAny: mask,
		groupMemories: g.tables.ranks, writers: g.tables.forwarderRanks, groupRank: int32(g.Rank), groupSize: int32(g.Ranks),
		timeoutNs: g.Timeout.Nanoseconds(), firstArea: stateBytes, areaBytes: g.areas.areaBytes, senderRegionBytes: g.areas.senderRegionBytes, layout: c.layout,
		rank: int32(g.Rank), ranks: int32(s.Ranks), capacity: int32(s.Capacity), hidden: int32(s.Hidden),
		experts: int32(s.Experts), topk: int32(s.TopK), tokens: int32(s.Tokens),
		localExperts: int32(s.LocalExperts()), parts: int32(s.parts()),
		sends: sends, receives: receives, admitsNextKernel: g.ownsGPU, signature: c.signature(),
	}
}

func (g *gpuBackend) launchShape(c *call) cuda.Launch {
	return cuda.Launch{
		Blocks: g.blocks, Threads: blockThreads, SharedBytes: sharedBytes(g.Ranks, c.shape.Experts),
		Dependent: g.ownsGPU, Stream: c.stream,
	}
}

func (g *gpuBackend) launch(c *call, sends, receives bool) error {
	if c.leavesOutRanks(&g.Config) && g.islands.count() == 1 { // across islands the headers show who is alive
		return g.launchWithLivenessCheck(c, sends, receives)
	}
	if sends && receives && (c.overwritesItsInput() || c.awaitsTiles()) {
		return cmp.Or(g.launchOne(c, true, false), g.launchOne(c, false, true))
	}
	return g.launchOne(c, sends, receives)
}

func (g *gpuBackend) launchOne(c *call, sends, receives bool) error {
	common, launch := g.callParams(c, sends, receives), g.launchShape(c)
	switch c.kind {
	case routeKind, normalDispatchKind, normalCombineKind:
		return g.launchNormal(c, common, launch)
	case elasticDispatchKind, elasticRepeatKind, elasticCombineKind, barrierKind:
		return g.launchElastic(c, common, launch)
	case dispatchKind:
		p := dispatchParamsOf(c, common)
		return g.kernels["dispatch_"+c.format.family()].Launch(launch, unsafe.Pointer(&p))
	case combineKind:
		if sends && c.awaitsTiles() {
			return g.sendAsFinished(c, true)
		}
		p := combineParamsOf(c, common)
		return g.kernels["combine"].Launch(launch, unsafe.Pointer(&p))
	}
	return g.kernels["refuse"].Launch(launch, unsafe.Pointer(&common))
}

func (g *gpuBackend) orderAfterLastCall(stream cuda.Stream) error {
	return g.device.Do(func() error { return g.order.wait(stream) })
}

func (g *gpuBackend) synchronize() error { return g.device.Do(cuda.Synchronize) }

func (g *gpuBackend) close() error {
	return g.device.SetUp(func() error {
		var err error
		if g.memory != nil {
			err = errors.Join(err, g.memory.Close())
		}
		for _, memory := range []cuda.Memory{g.mask, g.table} {
			if memory != 0 {
				err = errors.Join(err, memory.Free())
			}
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
