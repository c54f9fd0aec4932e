// Package ep moves tokens to their experts' ranks and back, through memory that the ranks share.
// docs/exchange.md describes the protocol.
package ep

import (
	"errors"
	"fmt"
	"math"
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
	Bytes       int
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
	// orderAfterLastCall makes a stream wait for the buffer's queued work.
	orderAfterLastCall(stream cuda.Stream) error
	synchronize() error
	close() error
}

// Buffer is one rank's end of the exchange. Its calls are collective: all ranks make them in the same order.
type Buffer struct {
	Config
	Transport peer.Transport

	areas   areas
	mutex   sync.Mutex
	backend backend // nil once closed
	current call
	pending bool // the current call has sent but not received
}

// NewBuffer allocates a rank's memory. The ranks then exchange their offers, and each calls Attach.
func NewBuffer(config Config) (*Buffer, error) {
	c := tensor.CheckOn(config.Device, "the buffer")
	c.Range("the number of ranks", config.Ranks, 1, MaxRanks)
	c.Range("the rank", config.Rank, 0, config.Ranks-1)
	c.Range("num_rdma_bytes", config.Bytes, 0, math.MaxInt64/2)
	if config.Timeout <= 0 {
		c.Failf("the timeout is %v, but must be positive", config.Timeout)
	}
	if c.Err != nil {
		return nil, c.Err
	}
	// Even the smallest buffer has room to refuse a call.
	bytes := max(config.Bytes, needs{signalBytes: announcementBytes(config.Ranks)}.memoryBytes())
	b := &Buffer{Config: config, areas: areasOf(bytes)}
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

// Offer is what the other ranks need from this one.
func (b *Buffer) Offer() peer.Offer { return b.backend.offer() }

// Attach connects to the ranks, given their offers in order. No rank may make a call until all have attached.
func (b *Buffer) Attach(offers []peer.Offer) (err error) {
	if len(offers) != b.Ranks {
		return fmt.Errorf("%d ranks made offers, but the group has %d", len(offers), b.Ranks)
	}
	for rank, offer := range offers {
		if offer.Bytes != offers[0].Bytes {
			return fmt.Errorf("num_rdma_bytes is %d on rank %d and %d on rank 0, but all ranks must agree",
				offer.Bytes, rank, offers[0].Bytes)
		}
	}
	if b.Transport, err = peer.ChooseTransport(offers, topology.Between); err != nil {
		return err
	}
	return b.backend.attach(offers)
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
	if err := b.backend.faults().take(b.Timeout); err != nil {
		return fmt.Errorf("an earlier call on this buffer failed: %w", err)
	}
	return nil
}

// start begins the call that prepare has left in b.current.
func (b *Buffer) start(split bool, prepare func()) (received bool, err error) {
	err = b.locked(func() error {
		if b.pending {
			return errors.New("the previous call must receive before the next one starts")
		}
		prepare()
		received, err = b.backend.start(&b.current, split)
		b.pending = err == nil && !received
		return err
	})
	return received, err
}

// Receive completes a call that has only sent, and says whether it has. It waits on the host for a moment at most,
// so that the caller can answer signals between tries. On the CPU it also reports the call's faults.
func (b *Buffer) Receive() (received bool, err error) {
	err = b.locked(func() error {
		if received = !b.pending; !received {
			received, err = b.backend.finish(&b.current)
			b.pending = !received
		}
		return err
	})
	return received, err
}

// Refuse takes the place of a call whose arguments this rank rejected, so that its peers fail at once and stay in step.
func (b *Buffer) Refuse(stream cuda.Stream) (received bool, err error) {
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
