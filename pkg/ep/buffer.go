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
	slotIslands  *protocol.Islands // the map of its calls through slots
	areas        protocol.Areas
	growth       int // its memory for slots is this many times Bytes
	ringsAt      int
	nonce        uint16
	sharesGPUs   bool // some of its ranks do
	livenessFile *peer.LivenessFile
	watch        *peer.Watch        // of the peers on this host
	internode    *internode.Backend // nil on one island
	calls        atomic.Int64

	mutex   sync.Mutex       // guards what follows
	device  protocol.Device  // nil once closed
	backend protocol.Backend // the device, or across islands internode
	callState
	earlier     error // a fault that was found when a later call started
	lost        error // why the buffer is broken, once that has been found
	pass        *pass // nil outside one
	mostTokens  int
	lastCounted uint64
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
	for err == nil {
		var request *Request
		if request, err = b.Next(Complete); err != nil || request.IsLast() {
			break
		}
		err = client.Serve(request)
		request.Served = err == nil
	}
	return err
}

// OrderAfterLastCall makes a stream wait for the work that the buffer has queued.
func (b *Buffer) OrderAfterLastCall(stream cuda.Stream) error {
	return b.locked(func() error { return b.device.OrderAfterLastCall(stream) })
}

// EditMask has later calls through slots leave some ranks out, or take them in again. It is local.
func (b *Buffer) EditMask(edit *MaskEdit, stream cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	if !b.Shrinks {
		c.Failf("the buffer was built with enable_shrink=False, but this call needs it to be True")
	}
	c.Range("rank_to_mask", edit.First, 0, b.Ranks-1)
	c.Range("the end of the ranks to mask", edit.End, 0, b.Ranks)
	if edit.Status.Present() {
		c.Dense(&edit.Status, tensor.Int32, b.Ranks)
	}
	return b.locked(func() error {
		if b.stage != idle && !edit.Status.Present() {
			c.Failf("the previous call must receive before the mask changes")
		}
		if c.Err != nil {
			return c.Err
		}
		return b.backend.EditMask(edit, stream)
	})
}

// Memories are those for the two flows, and for development the trace of the kernels' writes.
type Memories struct{ Slots, Rings, Trace protocol.Memory }

// Memories returns this rank's.
func (b *Buffer) Memories() (m Memories, err error) {
	err = b.locked(func() error {
		start := int(b.device.Address())
		m.Slots = protocol.Memory{Address: start, Bytes: b.Bytes * b.growth}
		m.Rings, m.Trace = protocol.Memory{Address: start + b.ringsAt, Bytes: b.RingBytes}, b.device.Trace()
		return nil
	})
	return m, err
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
