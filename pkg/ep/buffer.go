// Package ep moves tokens to their experts' ranks and back, through memory that the ranks share.
// docs/exchange.md describes the protocol.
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

// backend runs checked calls on one kind of device.
type backend interface {
	offer() peer.Offer
	attach(offers []peer.Offer) error
	faults() *faults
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
func NewBuffer(config Config) (*Buffer, error) {
	c := tensor.CheckOn(config.Device, "the buffer")
	c.Range("the number of ranks", config.Ranks, 1, MaxRanks)
	c.Range("the rank", config.Rank, 0, config.Ranks-1)
	c.Range("num_rdma_bytes", config.Bytes, 0, math.MaxInt64/2)
	c.Range("num_nvl_bytes", config.RingBytes, 0, math.MaxInt64/4)
	if config.Timeout <= 0 {
		c.Failf("the timeout is %v, but must be positive", config.Timeout)
	}
	if c.Err != nil {
		return nil, c.Err
	}
	// Even the smallest buffer has room to refuse a call.
	bytes := max(config.Bytes, needs{signalBytes: announcementBytes(config.Ranks)}.memoryBytes())
	b := &Buffer{Config: config, areas: areasOf(bytes), ringsAt: tensor.Align(bytes, alignment)}
	bytes = b.ringsAt + config.RingBytes
	var err error
	if config.Device == tensor.CPU {
		b.backend, err = newCPUBackend(config, b.areas, bytes)
	} else {
		b.backend, err = newGPUBackend(config, b.areas, bytes)
	}
	if err != nil {
		return nil, err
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
	var memories []peer.Offer
	for rank, offer := range offers {
		if offer.Bytes != offers[0].Bytes {
			return fmt.Errorf(differs, "num_rdma_bytes", offer.Bytes, rank, offers[0].Bytes)
		}
		if offer.RingBytes != offers[0].RingBytes {
			return fmt.Errorf(differs, "num_nvl_bytes", offer.RingBytes, rank, offers[0].RingBytes)
		}
		memories = append(memories, offer.Memory)
	}
	if b.Transport, err = peer.ChooseTransport(memories, topology.Between); err != nil {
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
	if err := b.backend.faults().take(b.Timeout); err != nil {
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
// can answer signals between tries. On the CPU it also reports the call's faults.
func (b *Buffer) Receive() (progress Progress, err error) {
	err = b.locked(func() error {
		if progress, err = b.receive(); err == nil && progress == Received && b.Device == tensor.CPU {
			return b.backend.faults().take(b.Timeout)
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
