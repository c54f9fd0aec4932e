// Package ep moves tokens to their experts' ranks and back: through memory that the ranks share, and where they share
// none, through forwarders. Every mode is a Call with other choices. A Buffer plans it, its client allocates the outputs
// that the plan describes, and the buffer then starts it and asks for whatever else it needs. Run does all of that.
//
// docs/internals describes the protocols, and has a glossary.
package ep

import (
	"errors"
	"sync"
	"sync/atomic"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/internode"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/peer"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

// Buffer is one rank's end of the exchange. Its calls are collective: all ranks make them in the same order, and each
// makes one at a time.
type Buffer struct {
	Config
	Transport peer.Transport

	sites        []topology.Site
	islands      *protocol.Islands
	areas        protocol.Areas
	growth       int // its memory for slots is this many times Bytes
	ringsAt      int
	nonce        uint16
	livenessFile *peer.LivenessFile
	watch        *peer.Watch        // of the peers on this host
	internode    *internode.Backend // nil on one island
	calls        atomic.Int64

	mutex   sync.Mutex       // guards what follows
	device  protocol.Device  // nil once closed
	backend protocol.Backend // the device, or across islands internode
	callState
	earlier    error // a fault that was found when a later call started
	lost       error // why the buffer is broken, once that has been found
	pass       *pass // nil outside one
	mostTokens int
}

// ErrClosed is the result of using a closed buffer.
var ErrClosed = errors.New("the buffer has been destroyed")

func (b *Buffer) locked(work func() error) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.device == nil {
		return ErrClosed
	}
	return work()
}

// Plan checks a call, and appends the outputs that need memory before it can start. It never waits.
func (b *Buffer) Plan(c *Call, outputs []*tensor.View) ([]*tensor.View, error) {
	check := tensor.CheckOn(b.Device, "the buffer")
	c.Plan = protocol.Plan{Shape: protocol.Shape{Ranks: b.Ranks}, Rings: protocol.NoRings}
	if c.Flow == Rings && c.Layout != ByToken {
		check.Failf("the layout is %d, but through the rings it must be ByToken", c.Layout)
	}
	switch c.Operation {
	case Dispatch:
		if b.planDispatch(&check, c); check.Err == nil {
			outputs = b.describeDispatch(c, outputs)
		}
	case Combine:
		if b.planCombine(&check, c); check.Err == nil {
			outputs = b.describeSums(c, outputs)
		}
	case Barrier:
		c.Shape.Tokens = min(max(c.Number, 0), 1<<16-1)
	}
	return outputs, check.Err
}

// Client is the program that makes a call, which has what the core lacks: an allocator and a network.
type Client interface {
	// Serve does what a request asks for, on the call's stream. An error ends the call.
	Serve(request *Request) error
}

// Run makes a whole call, which on a GPU may only be queued. If it fails, GiveUp keeps the ranks in step.
func (b *Buffer) Run(c *Call, client Client) error {
	outputs, err := b.Plan(c, nil)
	if err == nil && len(outputs) > 0 {
		err = client.Serve(&Request{Need: NeedsOutputs, Tensors: outputs})
	}
	if err == nil {
		err = b.Start(c)
	}
	if err != nil {
		return err
	}
	return b.Advance(Complete, client)
}

// Advance serves the requests of Next until the goal is reached.
func (b *Buffer) Advance(goal Goal, client Client) error {
	for {
		request, err := b.Next(goal)
		if err != nil || request.IsLast() {
			return err
		}
		if err := client.Serve(request); err != nil {
			return err
		}
		request.Served = true
	}
}

// OrderAfterLastCall makes a stream wait for the work that the buffer has queued.
func (b *Buffer) OrderAfterLastCall(stream cuda.Stream) error {
	return b.locked(func() error { return b.device.OrderAfterLastCall(stream) })
}

// Memory is the address and size of this rank's memory for one flow. It lasts until Close.
func (b *Buffer) Memory(flow Flow) (address uint64, bytes int, err error) {
	err = b.locked(func() error {
		address, bytes = b.device.Address(), b.Bytes*b.growth
		if flow == Rings {
			address, bytes = address+uint64(b.ringsAt), b.RingBytes
		}
		return nil
	})
	return address, bytes, err
}

// AwaitDevice waits for all the work on the buffer's device. Other threads may go on using the buffer meanwhile.
func (b *Buffer) AwaitDevice() error {
	var device protocol.Device
	if err := b.locked(func() error { device = b.device; return nil }); err != nil {
		return err
	}
	return device.Synchronize()
}

// Close waits for the buffer's device and frees everything. It does not wait for peers.
func (b *Buffer) Close() error {
	return b.locked(func() error {
		defer func() { b.device = nil }()
		err := b.device.Synchronize() // during which the watch may still have to end a wait
		if b.watch != nil {
			b.watch.Stop()
		}
		return errors.Join(err, b.livenessFile.Close(), b.backend.Close())
	})
}
