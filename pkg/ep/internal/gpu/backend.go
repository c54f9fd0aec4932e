// Package gpu runs the exchange's calls on a GPU, with the kernels in kernels/exchange.
package gpu

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/peer"
)

// backend is a protocol.Device.
type backend struct {
	protocol.Config
	islands *protocol.Islands
	areas   protocol.Areas
	device  *cuda.Device

	paddedSlots, packedSlots, routedRings, packedRings, headerJobs kernels // those that the buffer can use

	memory       *peer.GPUMemory
	mask, tables cuda.Memory
	faults       *protocol.Faults
	counts       *hostCounts
	ticket       uint64 // of the last launch that the host waits for

	blocks  int
	ownsGPU bool
	order   callOrder
}

// New loads and allocates everything now: later, either could have to wait for a kernel that waits for us.
func New(config protocol.Config, islands *protocol.Islands, areas protocol.Areas, bytes int) (protocol.Device, error) {
	device, err := cuda.Get(int(config.Device))
	if err != nil {
		return nil, err
	}
	g := &backend{Config: config, islands: islands, areas: areas, device: device}
	if err := loadAll(device, g.programs()); err != nil {
		return nil, err
	}
	err = device.SetUp(func() (err error) {
		if g.memory, err = peer.NewGPUMemory(device, bytes); err != nil {
			return err
		}
		if g.mask, err = cuda.Allocate(int(unsafe.Sizeof(protocol.Mask{}))); err != nil {
			return err
		}
		if g.tables, err = cuda.Allocate(int(unsafe.Sizeof(groupTables{}))); err != nil {
			return err
		}
		if g.counts, err = cuda.AllocateMapped[hostCounts](); err != nil {
			return err
		}
		g.faults, err = cuda.AllocateMapped[protocol.Faults]()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *backend) crosses() bool { return g.islands.Count() > 1 }

func (g *backend) programs() map[*kernels]variant {
	packed := g.TopK != 0
	programs := map[*kernels]variant{g.slotKernels(!packed): slotsVariant(packed, g.Shrinks, g.crosses())}
	if g.RingBytes > 0 {
		programs[&g.routedRings] = routedRings
	}
	if g.crosses() {
		programs[&g.headerJobs] = headerJobs
	} else if packed {
		programs[&g.packedRings] = packedRings
	}
	return programs
}

func (g *backend) slotKernels(padded bool) *kernels {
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
func (g *backend) Faults() *protocol.Faults    { return g.faults }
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
	g.blocks, g.ownsGPU = max(1, min(protocol.MaxBlocks, g.device.SMs/sharers)), sharers == 1
	return g.device.SetUp(func() error {
		if err := g.memory.Attach(offers); err != nil {
			return err
		}
		return g.writeTables()
	})
}

func (g *backend) Start(c *protocol.Call) (received bool, err error) {
	return !c.Split, g.device.Do(func() (err error) {
		if refuses := c.Operation == protocol.Refusal; c.Split || refuses {
			// No peer waits for a call that is only being captured, so there is nothing to refuse.
			if c.Capture, err = c.Stream.Capture(); err != nil || c.Capture != 0 && refuses {
				return err
			}
		}
		if err := g.followFor(c); err != nil {
			return err
		}
		return g.launch(c, !c.Continues, !c.Split)
	})
}

func (g *backend) followFor(c *protocol.Call) error {
	if c.Ordered {
		return g.order.record(c.Stream)
	}
	return g.order.follow(c.Stream)
}

func (g *backend) Finish(c *protocol.Call) (received bool, err error) {
	return true, g.device.Do(func() error {
		if err := g.order.follow(c.Stream); err != nil { // the mask may have been read on another stream meanwhile
			return err
		}
		return g.launch(c, false, true)
	})
}

func (g *backend) Totals(c *protocol.Call) (totals []int32, mostTokens int, err error) {
	if done, err := g.awaitTicket(&g.counts.done, c.Stream); !done {
		return nil, 0, err
	}
	return slices.Clone(g.counts.totals[:1+c.Shape.LocalExperts()]), int(g.counts.mostTokens), nil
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
	err = g.device.Do(func() error {
		capture, err = stream.Capture()
		return err
	})
	return capture, err
}

func (g *backend) IsIdle(stream cuda.Stream) (idle bool, err error) {
	err = g.device.Do(func() error {
		idle, err = stream.IsIdle()
		return err
	})
	return idle, err
}

func (g *backend) OrderAfterLastCall(stream cuda.Stream) error {
	return g.device.Do(func() error { return g.order.wait(stream) })
}

func (g *backend) Synchronize() error { return g.device.Do(cuda.Synchronize) }

func (g *backend) Close() error {
	return g.device.SetUp(func() error {
		var err error
		if g.memory != nil {
			err = errors.Join(err, g.memory.Close())
		}
		for _, memory := range []cuda.Memory{g.mask, g.tables} {
			if memory != 0 {
				err = errors.Join(err, memory.Free())
			}
		}
		if g.counts != nil {
			err = errors.Join(err, cuda.FreeMapped(g.counts))
		}
		if g.faults != nil {
			err = errors.Join(err, cuda.FreeMapped(g.faults))
		}
		return err
	})
}
