// Package internode runs calls across islands. It has no network of its own: a call stops at each transfer, and hands
// its client a protocol.Request for an all-to-all. steps.go has what each call does, and docs/internals/hosts.md why.
package internode

import (
	"errors"
	"fmt"
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// Backend is a protocol.Backend whose calls must be taken through Next between Start and Finish.
type Backend struct {
	protocol.Packer
	device               protocol.Device
	config               *protocol.Config
	islands, slotIslands *protocol.Islands
	onGPU                bool

	pairwise      bool // each peer has a communicator of its own
	maskedByHand  [protocol.MaxRanks]bool
	agreedHeaders *protocol.Headers           // of the last call that checked them, if the ranks agreed
	agreedBefore  map[protocol.Signature]bool // the calls of a fixed size that they have agreed on before

	progress

	watching sync.Mutex // guards what follows, and keeps the packer open
	clocks   [protocol.MaxRanks]transferClock
	closed   bool
	aborted  bool
	cause    error // nil if it was a deadline
}

// progress is how far the current call has come.
type progress struct {
	steps             []step // that are left
	request           *protocol.Request
	movesRows         bool // or else the ranks have not agreed
	heedsMask         bool
	onSideStream      bool
	sideStreamHasWork bool // that the call's stream has not waited for
	pairing           pairing

	onIsland       *protocol.Call      // the forwarders' part of a call through the rings, while it runs
	dummies        []protocol.Transfer // that are staged, and have not been asked for
	hasSentDummies bool
}

// New joins a device's ranks to those of other islands.
func New(device protocol.Device, config *protocol.Config, islands *protocol.Islands) *Backend {
	return &Backend{
		Packer: device.Packer(), device: device, config: config, islands: islands, slotIslands: islands.ForSlots(config),
		onGPU:    config.Device != tensor.CPU,
		pairwise: config.Shrinks, agreedBefore: map[protocol.Signature]bool{},
	}
}

// Start only chooses the call's steps. Both ends of a transfer must give the same size, so a call normally checks the
// headers first, which waits on the host. One through slots on a GPU does so only the first time for each shape. After
// that, and in a graph, it is optimistic: it queues the transfer at once.
func (r *Backend) Start(c *protocol.Call) (received bool, err error) {
	r.progress = progress{heedsMask: c.HeedsMask(r.config)}
	if err := r.Begin(c); err != nil {
		return false, err
	}
	switch {
	case c.Capture != 0 && c.Operation == protocol.Refusal: // no peer waits for a call that is only being captured
		return true, nil
	case c.Continues && c.Flow == protocol.Slots: // its rows have crossed already
		return r.Packer.Start(c)
	}
	c.FitsTokens = fitsTokens(c)
	c.Optimistic = c.HasFixedSize() && !c.FitsTokens && (c.Capture != 0 || r.onGPU && r.agreedBefore[c.Signature().Sizes()])
	r.steps, r.movesRows = stepsOf(c), c.Optimistic || c.Continues && r.agreedHeaders != nil
	return false, nil
}

// fitsTokens says whether a call checks the headers to learn how few rows it needs to transfer. A dispatch that waits for
// its counts loses nothing by that. A call with its handle would not wait otherwise, so it must save half the capacity.
func fitsTokens(c *protocol.Call) bool {
	mayWait := c.HasFixedSize() && c.Handle.Counted && c.Capture == 0 && !c.Split
	return mayWait && (!c.HasHandle() || 2*c.Handle.MostTokens <= c.Shape.Capacity)
}

// Next runs the call up to its next request. It returns nil at the call's end, or before a wait that is not allowed.
// A failure breaks the buffer, which is how it is reported.
func (r *Backend) Next(c *protocol.Call, mayWait bool) *protocol.Request {
	if r.request != nil && r.request.Served {
		r.request = nil
	}
	for r.request == nil && len(r.steps) > 0 {
		current, done, err := r.steps[0], true, error(nil)
		waits := current.waits != nil && current.waits(r, c)
		if waits && !mayWait {
			return nil
		}
		if waits {
			err = r.awaitSideStream()
		}
		if err == nil && (current.applies == nil || current.applies(r, c)) {
			done, err = current.run(r, c)
		}
		switch {
		case err != nil || r.lost(): // what a step that has timed out leaves behind must not be sent on
			r.Fail(err)
		case done:
			r.steps = r.steps[1:]
		case r.request == nil:
			return &protocol.Request{Need: protocol.NeedsTime}
		}
	}
	return r.request
}

// enterSideStream puts the following jobs and transfers on the side stream, after what the call's has queued.
func (r *Backend) enterSideStream() error {
	r.onSideStream, r.sideStreamHasWork = r.onGPU, true
	r.UseSideStream(true)
	return r.AwaitOtherStream()
}

// leaveSideStream puts them back on the call's stream, beside what the side stream has queued.
func (r *Backend) leaveSideStream() {
	r.onSideStream = false
	r.UseSideStream(false)
}

// awaitSideStream puts them on the call's stream too, but after what the side stream has queued.
func (r *Backend) awaitSideStream() error {
	if !r.sideStreamHasWork {
		return nil
	}
	r.sideStreamHasWork = false
	r.leaveSideStream()
	return r.AwaitOtherStream()
}

// Finish follows Next, which has done all the work.
func (r *Backend) Finish(*protocol.Call) (received bool, err error) {
	if len(r.steps) > 0 {
		r.steps = nil
		return true, errors.New("a call across hosts that is captured in a graph must have its hook captured too")
	}
	return true, nil
}

// Settled holds for calls through the rings, which wait for the headers.
func (r *Backend) Settled(c *protocol.Call) bool {
	return r.Packer.Settled(c) || c.Flow == protocol.Rings || r.lost()
}

// Counts does not know the most tokens of a call through the rings. It cannot be captured, so nothing needs them.
func (r *Backend) Counts(c *protocol.Call) (protocol.Counts, error) {
	counts := protocol.Counts{MostTokens: -1}
	switch {
	case c.Flow == protocol.Slots && r.lost(): // and so has not counted
		counts.Totals = []int32{-1}
	case c.Flow == protocol.Slots:
		return r.Packer.Counts(c)
	case r.agreedHeaders == nil:
		counts.Totals = make([]int32, 1+c.Shape.LocalExperts())
	default:
		counts.Totals, counts.TagsAgree = r.agreedHeaders.Totals(c.Shape.LocalExperts()), r.agreedHeaders.AllHaveTag(c.Tag)
		counts.CallNumber = r.Watch().CallNumber.Load()
	}
	return counts, nil
}

func (r *Backend) lost() bool { return r.device.Faults().Lost() }

// Fail ends the call, and the buffer with it: the peers' transfers would no longer have a match.
func (r *Backend) Fail(cause error) {
	r.watching.Lock()
	defer r.watching.Unlock()
	if !r.aborted {
		r.aborted, r.cause = true, cause
	}
	r.steps, r.request, r.agreedHeaders = nil, nil, nil
	r.Abort()
	r.BreakBuffer()
	_ = r.awaitSideStream() // the client is about to free the staging, and has the first failure to report
}

// Explain adds what the transfers have shown to the error of a broken buffer.
func (r *Backend) Explain(missing *protocol.MissingRanksError) error {
	r.watching.Lock()
	defer r.watching.Unlock()
	if r.Watch().Mismatched.Load() != 0 {
		var faults protocol.Faults
		r.Watch().CopyHeaders(r.config.Ranks).Agree(&faults)
		return fmt.Errorf("%w, and its transfer between hosts was already queued: build a new buffer", faults.Take())
	}
	missing.Cause = r.cause
	return missing
}

// HasBeenReset is false because zeroing memory does not bring back an aborted communicator. It still waits for the
// stream, whose jobs find out which headers are missing.
func (r *Backend) HasBeenReset(stream cuda.Stream) (bool, error) {
	_, err := r.Packer.HasBeenReset(stream)
	return false, err
}

// EditMask also keeps a copy on the host.
func (r *Backend) EditMask(edit *protocol.MaskEdit, stream cuda.Stream) error {
	if edit.Status.Present() {
		return r.Packer.EditMask(edit, stream)
	}
	if capture, err := r.device.CaptureOf(stream); err != nil {
		return err
	} else if capture != 0 {
		return errors.New("across hosts the mask decides which transfers are queued, so a change to it cannot be captured in a graph")
	}
	for rank := edit.First; rank < edit.End; rank++ {
		r.maskedByHand[rank] = edit.Masks
	}
	return r.Packer.EditMask(edit, stream)
}

// Close first ends the watch.
func (r *Backend) Close() error {
	r.watching.Lock()
	r.closed = true
	r.watching.Unlock()
	return r.Packer.Close()
}
