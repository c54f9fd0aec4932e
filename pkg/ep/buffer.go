// Package ep moves tokens to their experts' ranks and back: through memory that the ranks share, and where they share
// none, through relays. docs/exchange.md and docs/hosts.md describe the two protocols.
package ep

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

// Config describes one rank's buffer.
type Config struct {
	Rank, Ranks int
	Device      tensor.Device
	Bytes       int           // for low-latency calls
	RingBytes   int           // for normal mode
	Timeout     time.Duration // of any one wait for a peer
}

// Locate describes this process as a rank on a device, for NewBufferAcross.
func Locate(device tensor.Device) (topology.Site, error) {
	if device == tensor.CPU {
		return topology.Survey("")
	}
	gpu, err := cuda.Get(int(device))
	if err != nil {
		return topology.Site{}, err
	}
	return topology.Survey(gpu.UUID)
}

// backend runs checked calls on one kind of device.
type backend interface {
	offer() peer.Offer
	attach(offers []peer.Offer) error
	faults() *faults
	takeFault() error
	// settled says whether the host knows a call's faults once the call has received.
	settled(c *call) bool
	withPacking() (packer, error)
	address() uint64 // of this rank's memory
	// start sends, and also receives unless it is split or would have to wait on the host.
	start(c *call, split bool) (received bool, err error)
	// finish tries to receive, for a short while at most.
	finish(c *call) (received bool, err error)
	// abandoned says whether the call's send went into a graph capture that has since ended.
	abandoned(c *call) (bool, error)
	// orderAfterLastCall makes a stream wait for the buffer's queued work.
	orderAfterLastCall(stream cuda.Stream) error
	countChoices(c *Choices, stream cuda.Stream) error
	totals(c *call) ([]int32, error)
	synchronize() error
	close() error
}

// Buffer is one rank's end of the exchange. Its calls are collective: all ranks make them in the same order.
type Buffer struct {
	Config
	Transport peer.Transport

	islands *islands
	relay   *relayBackend // the backend, across islands
	areas   areas
	ringsAt int
	salt    uint16 // the same on all ranks; it keeps this buffer's handles apart from another's
	mutex   sync.Mutex
	backend backend // nil once closed
	current call
	earlier error // a fault that was found when a later call started
	pending bool  // the current call has sent but not received
}

// NewBuffer allocates a rank's memory. The ranks then exchange their offers, and each calls Attach.
// They must all be able to map each other's memory.
func NewBuffer(config Config) (*Buffer, error) { return NewBufferAcross(config, nil) }

// NewBufferAcross is NewBuffer for ranks that may be anywhere, given what Locate returned on each.
func NewBufferAcross(config Config, sites []topology.Site) (*Buffer, error) {
	c := tensor.CheckOn(config.Device, "the buffer")
	c.Range("the number of ranks", config.Ranks, 1, MaxRanks)
	c.Range("the rank", config.Rank, 0, config.Ranks-1)
	c.Range("num_rdma_bytes", config.Bytes, 0, math.MaxInt64/4/MaxRanks)
	c.Range("num_nvl_bytes", config.RingBytes, 0, math.MaxInt64/4)
	if config.Timeout <= 0 {
		c.Failf("the timeout is %v, but must be positive", config.Timeout)
	}
	if sites != nil && len(sites) != config.Ranks {
		c.Failf("%d ranks were located, but the group has %d", len(sites), config.Ranks)
	}
	for rank, site := range sites {
		if (site.GPU == "") != (sites[0].GPU == "") {
			c.Failf("of ranks 0 and %d one has its buffer on a GPU and one on the CPU, but all must use the same kind of device", rank)
		}
	}
	if c.Err != nil {
		return nil, c.Err
	}
	of := make([]int, config.Ranks)
	copy(of, topology.Islands(sites))
	islands := mapIslands(config.Rank, of)
	// Even the smallest buffer has room to refuse a call.
	bytes := max(config.Bytes*islands.growth(), needs{signalBytes: announcementBytes(config.Ranks)}.memoryBytes())
	b := &Buffer{Config: config, islands: islands, areas: areasOf(bytes), ringsAt: tensor.Align(bytes, alignment)}
	newBackend, err := newGPUBackend, error(nil)
	if config.Device == tensor.CPU {
		newBackend = newCPUBackend
	}
	if b.backend, err = newBackend(config, islands, b.areas, b.ringsAt+config.RingBytes); err != nil {
		return nil, err
	}
	if islands.count() > 1 {
		packer, err := b.backend.withPacking()
		if err != nil {
			return nil, errors.Join(err, b.backend.close())
		}
		b.relay = &relayBackend{packer: packer, islands: islands, onGPU: config.Device != tensor.CPU, proven: map[signature]bool{}}
		b.backend = b.relay
	}
	return b, nil
}

// Offer is what the other ranks need from one.
type Offer struct {
	Memory           peer.Offer
	Bytes, RingBytes int
	Salt             uint16
}

// Offer returns this rank's.
func (b *Buffer) Offer() Offer {
	return Offer{b.backend.offer(), b.Bytes, b.RingBytes, uint16(rand.Uint32())}
}

// Attach connects to the ranks, given their offers in order. No rank may make a call until all have attached.
func (b *Buffer) Attach(offers []Offer) (err error) {
	if len(offers) != b.Ranks {
		return fmt.Errorf("%d ranks made offers, but the group has %d", len(offers), b.Ranks)
	}
	const differs = "%s is %d on rank %d and %d on rank 0, but all ranks must agree"
	var nearby []peer.Offer
	memories := make([]peer.Offer, b.Ranks)
	for rank, offer := range offers {
		if offer.Bytes != offers[0].Bytes {
			return fmt.Errorf(differs, "num_rdma_bytes", offer.Bytes, rank, offers[0].Bytes)
		}
		if offer.RingBytes != offers[0].RingBytes {
			return fmt.Errorf(differs, "num_nvl_bytes", offer.RingBytes, rank, offers[0].RingBytes)
		}
		if b.islands.isNeighbour(rank) {
			memories[rank], nearby = offer.Memory, append(nearby, offer.Memory)
		}
	}
	if b.Transport, err = peer.ChooseTransport(nearby, topology.Between); err != nil {
		return err
	}
	b.salt = offers[0].Salt
	return b.backend.attach(memories)
}

// ErrClosed is the result of using a closed buffer.
var ErrClosed = errors.New("the buffer has been destroyed")

func (b *Buffer) locked(work func() error) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.backend == nil {
		return ErrClosed
	}
	return work()
}

// Fault reports, once, what an earlier call found wrong on a GPU. It does not wait for calls that are still queued.
func (b *Buffer) Fault() error { return b.locked(b.fault) }

func (b *Buffer) fault() error {
	if err := b.earlier; err != nil {
		b.earlier = nil
		b.backend.faults().badExpert.Store(0) // a layout and its dispatch would each report the same id
		return err
	}
	if err := b.backend.takeFault(); err != nil {
		return fmt.Errorf("an earlier call on this buffer failed: %w", err)
	}
	return nil
}

// Started describes a call that has sent.
type Started struct {
	Received bool // or else Receive must follow
	// Faulted says that Fault has an earlier call's failure to report. This call goes ahead all the same: ranks learn
	// of a failure at different moments, and would fall out of step if each then left out a call.
	Faulted bool
}

// start begins the call that prepare leaves in b.current.
func (b *Buffer) start(split bool, prepare func()) (started Started, err error) {
	err = b.locked(func() error {
		if b.pending {
			return errors.New("the previous call must receive before the next one starts")
		}
		prepare()
		if !b.current.continues && b.earlier == nil {
			b.earlier = b.fault()
		}
		started.Faulted = b.earlier != nil
		started.Received, err = b.backend.start(&b.current, split)
		b.pending = err == nil && !started.Received
		return err
	})
	return started, err
}

// Progress is the outcome of trying to complete a call that has only sent.
type Progress int

// The outcomes.
const (
	Waiting Progress = iota
	Received
	Abandoned // the send was captured in a graph without its receive
)

// Receive tries to complete the call that has only sent. It waits on the host for a moment at most, so that the caller
// can answer signals between tries. It also reports the call's faults, where the host knows them by then.
func (b *Buffer) Receive() (progress Progress, err error) {
	err = b.locked(func() error {
		if progress, err = b.receive(); err == nil && progress == Received && b.backend.settled(&b.current) {
			return b.backend.takeFault()
		}
		return err
	})
	return progress, err
}

// MakeWay is Receive on behalf of a later call. Faults are left for that call to find.
func (b *Buffer) MakeWay() (progress Progress, err error) {
	err = b.locked(func() error {
		// Its send has not run, and may never: a real receive would wait for it in vain.
		if abandoned, err := b.backend.abandoned(&b.current); b.pending && (abandoned || err != nil) {
			b.pending, progress = false, Abandoned
			return err
		}
		progress, err = b.receive()
		return err
	})
	return progress, err
}

func (b *Buffer) receive() (Progress, error) {
	if b.pending {
		received, err := b.backend.finish(&b.current)
		if b.pending = !received; b.pending || err != nil {
			return Waiting, err
		}
	}
	return Received, nil
}

// Refuse takes the place of a call whose arguments this rank rejected, so that its peers fail at once and stay in step.
func (b *Buffer) Refuse(stream cuda.Stream) (Started, error) {
	return b.start(false, func() {
		b.current = call{kind: refusalKind, shape: Shape{Ranks: b.Ranks}, stream: stream}
	})
}

// OrderAfterLastCall makes a stream wait for the work that the buffer has queued.
func (b *Buffer) OrderAfterLastCall(stream cuda.Stream) error {
	return b.locked(func() error { return b.backend.orderAfterLastCall(stream) })
}

// Memory is the address and size of this rank's memory for one mode. It lasts until Close.
func (b *Buffer) Memory(lowLatency bool) (address uint64, bytes int, err error) {
	err = b.locked(func() error {
		if address, bytes = b.backend.address(), b.Bytes*b.islands.growth(); !lowLatency {
			address, bytes = address+uint64(b.ringsAt), b.RingBytes
		}
		return nil
	})
	return address, bytes, err
}

// Synchronize waits for the buffer's device, and then is Fault.
func (b *Buffer) Synchronize() error {
	return b.locked(func() error {
		if err := b.backend.synchronize(); err != nil {
			return err
		}
		return b.fault()
	})
}

// Close waits for the buffer's device and frees everything. It does not wait for peers.
func (b *Buffer) Close() error {
	return b.locked(func() error {
		defer func() { b.backend = nil }()
		return b.backend.close()
	})
}
