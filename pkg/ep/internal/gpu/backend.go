// Package gpu runs the exchange's calls on a GPU, with the kernels in kernels/exchange.
package gpu

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/jit"
	"moego/pkg/peer"
)

// backend is a protocol.Device.
type backend struct {
	protocol.Config
	islands, slotIslands *protocol.Islands
	areas                protocol.Areas
	device               *cuda.Device

	paddedSlots, packedSlots, routedRings, packedRings, headerJobs jit.Kernels // those that the buffer can use

	memory      *peer.GPUMemory
	tables      groupTables
	tablesOnGPU cuda.Memory
	trace       cuda.Memory // 0 unless writes are traced
	mapped      *mappedMemory
	ticket      uint64 // of the last launch that the host waits for

	mostBlocks   int // this rank's share of the GPU
	blocks       int // as many of those as fit the current call's stream
	blocksStream cuda.Stream
	ownsGPU      bool
	order        callOrder
	err          error // the first in the current run of queue
}

// mappedMemory is the host memory that kernels write.
type mappedMemory struct {
	faults protocol.Faults
	counts hostCounts
	watch  protocol.Watch
}

// New loads and allocates everything now: later, either could have to wait for a kernel that waits for us.
func New(config protocol.Config, islands *protocol.Islands, areas protocol.Areas, bytes int) (protocol.Device, error) {
	device, err := cuda.Get(int(config.Device))
	if err != nil {
		return nil, err
	}
	g := &backend{Config: config, islands: islands, slotIslands: islands.ForSlots(&config), areas: areas, device: device}
	if err := g.loadKernels(); err != nil {
		return nil, err
	}
	err = device.SetUp(func() (err error) {
		if g.memory, err = peer.NewGPUMemory(device, bytes); err != nil {
			return err
		}
		if g.tablesOnGPU, err = cuda.Allocate(int(unsafe.Sizeof(g.tables))); err != nil {
			return err
		}
		g.mapped, err = cuda.AllocateMapped[mappedMemory]()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *backend) crosses() bool { return len(g.islands.LocalPeers) < g.Ranks }

func (g *backend) slotKernels(padded bool) *jit.Kernels {
	if padded {
		return &g.paddedSlots
	}
	return &g.packedSlots
}

// PreparePacked loads the kernels of packed rows, but not those of their rings.
func (g *backend) PreparePacked() (err error) {
	g.packedSlots, err = slotsVariant(true, false, g.crosses()).load(g.device)
	return err
}

func (g *backend) Offer() peer.Offer           { return g.memory.Offer }
func (g *backend) Faults() *protocol.Faults    { return &g.mapped.faults }
func (g *backend) Settled(*protocol.Call) bool { return false }
func (g *backend) Address() uint64             { return uint64(g.memory.Offer.Address) }

// HasBeenReset cannot wait for a stream that is being captured. A capture follows a sync, so it need not.
func (g *backend) HasBeenReset(stream cuda.Stream) (reset bool, err error) {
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

func (g *backend) Attach(offers []peer.Offer) error {
	sharers := 0
	for _, offer := range offers {
		if offer.GPU == g.device.UUID {
			sharers++
		}
	}
	// Blocks wait for each other, so those of all the ranks on this GPU must be resident together.
	// For the same reason such ranks admit no later kernel early: it would sit on the SMs that a peer needs.
	g.mostBlocks, g.ownsGPU = max(1, min(protocol.MaxBlocks, g.device.SMs/sharers)), sharers == 1
	return g.device.SetUp(func() error {
		if err := g.memory.Attach(g.Rank, offers); err != nil {
			return err
		}
		return g.writeTables()
	})
}

// queue runs some launches, and returns the first error. After one, the others do nothing.
func (g *backend) queue(launches func()) error {
	return g.device.Do(func() error {
		g.err = nil
		launches()
		return g.err
	})
}

func (g *backend) launchKernel(kernel cuda.Kernel, launch cuda.Launch, parameters unsafe.Pointer) {
	if g.err == nil {
		g.err = kernel.Launch(launch, parameters)
	}
}

// begin orders a call after the last one. A stream of a green context has only some of the SMs, and the blocks must all
// be resident on those.
func (g *backend) begin(c *protocol.Call) error {
	if g.blocks == 0 || c.Stream != g.blocksStream {
		sms, err := c.Stream.SMs()
		if err != nil {
			return err
		}
		g.blocks, g.blocksStream = min(cmp.Or(sms, g.mostBlocks), g.mostBlocks), c.Stream
	}
	return g.order.add(c.Stream, c.Ordered)
}

func (g *backend) Start(c *protocol.Call) (received bool, err error) {
	return !c.Split, g.queue(func() {
		if refuses := c.Operation == protocol.Refusal; c.Split || refuses {
			// No peer waits for a call that is only being captured, so there is nothing to refuse.
			if c.Capture, g.err = c.Stream.Capture(); g.err != nil || c.Capture != 0 && refuses {
				return
			}
		}
		g.err = g.begin(c)
		g.launch(c, !c.Continues, !c.Split)
	})
}

func (g *backend) Finish(c *protocol.Call) (received bool, err error) {
	return true, g.queue(func() {
		g.err = g.order.add(c.Stream, false) // the mask may have been read on another stream meanwhile
		g.launch(c, false, true)
	})
}

func (g *backend) Counts(c *protocol.Call) (protocol.Counts, error) {
	counts := &g.mapped.counts
	if done, err := g.awaitTicket(&counts.done, c.Stream); !done {
		return protocol.Counts{}, err
	}
	totals := slices.Clone(counts.totals[:1+c.Shape.LocalExperts()])
	return protocol.Counts{Totals: totals, MostTokens: int(counts.mostTokens), CallNumber: counts.callNumber, TagsAgree: counts.tagsAgree}, nil
}

// awaitTicket waits a short while, and needs no deadline of its own: what it waits for has one. It polls memory, since
// polling the driver holds up other threads' launches, and asks the driver only whether the GPU has failed.
func (g *backend) awaitTicket(done *atomic.Uint64, stream cuda.Stream) (bool, error) {
	for start := time.Now(); time.Since(start) < protocol.WaitSlice; {
		if done.Load() == g.ticket {
			return true, nil
		}
	}
	_, err := g.IsIdle(stream)
	return false, err
}

func (g *backend) CaptureOf(stream cuda.Stream) (capture uint64, err error) {
	err = g.queue(func() { capture, g.err = stream.Capture() })
	return capture, err
}

func (g *backend) IsIdle(stream cuda.Stream) (idle bool, err error) {
	err = g.queue(func() { idle, g.err = stream.IsIdle() })
	return idle, err
}

func (g *backend) OrderAfterLastCall(stream cuda.Stream) error {
	order := g.order // a copy, since the stream has no call
	return g.device.Do(func() error { return order.add(stream, false) })
}

func (g *backend) Synchronize() error { return g.device.Do(cuda.Synchronize) }

func (g *backend) Close() error {
	return g.device.SetUp(func() (err error) {
		if g.memory != nil {
			err = g.memory.Close()
		}
		for _, memory := range []cuda.Memory{g.tablesOnGPU, g.trace} {
			if memory != 0 {
				err = errors.Join(err, memory.Free())
			}
		}
		if g.mapped != nil {
			err = errors.Join(err, cuda.FreeMapped(g.mapped))
		}
		return err
	})
}
