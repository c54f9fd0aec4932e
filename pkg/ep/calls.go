package ep

import (
	"cmp"
	"errors"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/cpu"
	"moego/pkg/ep/internal/protocol"
)

// Goal says how far Next is to take the buffer's calls.
type Goal int

// The goals.
//
//python:export GOAL_
const (
	Complete    Goal = iota // end the current call, and report its faults
	Send                    // stop a split call before it waits for a peer
	SendForHook             // the same, and report an earlier call's fault, since the call may never be asked again
	MakeWay                 // end all that is left, on behalf of a later call, which is left to find the faults
	SendOwed                // as much of that as the peers need, after GiveUp
)

// stage is how far the current call has come.
type stage int

const (
	idle       stage = iota
	receiving        // it has sent
	received         // or on a GPU has queued that
	counting         // the host waits for its totals
	allocating       // and then for outputs that fit them
)

type callState struct {
	call       *Call
	stream     cuda.Stream // the last call's
	lastRecord uint64      // the address of its handle's
	stage      stage
	request    *Request // the last one with a number
	requests   int

	// faulted says that an earlier call's failure is due. This call goes ahead all the same: ranks learn of a failure at
	// different moments, and would fall out of step if each then left out a call.
	faulted     bool
	countFailed bool
	erased      error

	refusalStream  cuda.Stream
	refusalFlow    Flow
	owedRefusals   int
	owes           bool // those, or rows
	wasInterrupted bool // in a pass, whose faults nobody wants to hear of
}

// The requests that are only their need.
var (
	ended     = &Request{Need: NeedsNothing}
	sent      = &Request{Need: protocol.NeedsReceiving}
	abandoned = &Request{Need: protocol.WasAbandoned}
)

// Start begins a planned call whose outputs have memory. The buffer keeps it until Next has ended it.
func (b *Buffer) Start(c *Call) error {
	return b.locked(func() error {
		if b.stage != idle || b.owedRefusals > 0 {
			return errors.New("the previous call must receive before the next one starts")
		}
		return b.begin(c)
	})
}

// callNumberBits is the width of a call's number in a signal.
const callNumberBits = 64 - protocol.SignalValueBits

// LastCounted numbers the last call that has waited for its counts. The difference between two calls' numbers is the same
// on all ranks, even if some replay graphs, whereas Calls counts a capture and not its replays. The first dispatch after
// a reset begins a new generation, whose numbers are far above all the earlier ones.
func (b *Buffer) LastCounted() (number int, err error) {
	err = b.locked(func() error {
		number = int(b.device.Faults().LastGeneration.Load()<<callNumberBits + b.lastCounted)
		return nil
	})
	return number, err
}

// Calls counts those that have started, as the peers have seen them. It never waits.
func (b *Buffer) Calls() int { return int(b.calls.Load()) }

func (b *Buffer) begin(c *Call) error {
	c.Ordered = c.Progress.Present() && b.lastRecord == c.Handle.Record.Address()
	if b.pass != nil {
		c.Caller = b.pass.caller
	}
	b.call, b.stream, b.lastRecord, b.countFailed, b.erased = c, c.Stream, 0, false, nil
	if c.Operation == Dispatch {
		b.lastRecord = c.Handle.Record.Address()
	}
	if b.earlier == nil {
		b.earlier = b.fault()
	}
	err := b.launch()
	if err == nil {
		b.calls.Add(1)
	}
	return err
}

// launch starts the current call, or its second half.
func (b *Buffer) launch() (err error) {
	b.holdEarlierFault()
	hasReceived := true
	switch {
	case b.lost == nil:
		b.faulted = b.earlier != nil
		hasReceived, err = b.backend.Start(b.call)
	case b.call.Operation == protocol.Refusal: // a broken buffer sends nothing, and has no step to keep
		b.earlier = nil
	default:
		err, b.earlier = cmp.Or(b.earlier, b.lost), nil
	}
	switch {
	case err != nil:
		b.stage = idle
	case hasReceived:
		b.stage = received
	default:
		b.stage = receiving
	}
	return cmp.Or(err, b.showIdle())
}

// Next takes the buffer's calls towards a goal, up to the next request. It waits on the host for a moment at most.
func (b *Buffer) Next(goal Goal) (request *Request, err error) {
	err = b.locked(func() error {
		for request == nil && err == nil {
			request, err = b.advance(goal)
		}
		if request != nil && !request.IsLast() && request != b.request {
			b.requests++
			b.request, request.Number = request, b.requests
		}
		return err
	})
	return request, err
}

// advance takes one step, and returns nil if another can follow.
func (b *Buffer) advance(goal Goal) (*Request, error) {
	c := b.call
	if goal == SendOwed && !b.owes && b.stage != idle {
		return sent, nil
	}
	switch b.stage {
	case receiving:
		return b.receive(goal)
	case received:
		switch {
		case c.WaitsForCounts && !c.Continues && goal == Complete:
			b.stage = counting
		case c.OnlyCounts():
			return nil, b.startSecondHalf(c.WaitsForCounts)
		default:
			return nil, b.end(goal)
		}
	case counting, allocating:
		switch {
		case goal != Complete:
			b.stage = received // which drops the rows
		case b.stage == counting:
			return b.awaitTotals()
		case !b.request.Served:
			return b.request, nil
		default:
			return nil, b.startSecondHalf(false)
		}
	case idle:
		return b.settle(goal)
	}
	return nil, nil
}

func (b *Buffer) receive(goal Goal) (*Request, error) {
	c, mayWait := b.call, goal != Send && goal != SendForHook
	isAbandoned, err := b.isAbandoned()
	switch {
	case err != nil || isAbandoned && goal == MakeWay: // its send has not run, and may never: a receive would wait in vain
		b.stage = idle
		return abandoned, err
	case b.internode != nil && !isAbandoned:
		if request := b.internode.Next(c, mayWait); request != nil {
			return request, nil
		}
	case goal == SendOwed && c.Operation == protocol.Refusal && b.owedRefusals == 0:
		return sent, nil
	}
	if !mayWait {
		if goal == SendForHook && b.faulted {
			b.faulted = false
			return sent, b.fault()
		}
		return sent, nil
	}
	hasReceived, err := b.backend.Finish(c)
	switch {
	case errors.Is(err, cpu.ErrErased):
		b.erased = err
	case err != nil:
		b.stage = idle
		return nil, err
	case !hasReceived:
		return &Request{Need: NeedsTime}, nil
	}
	b.stage = received
	return nil, b.showIdle()
}

// isAbandoned says whether the current call's send went into a graph capture that has since ended.
func (b *Buffer) isAbandoned() (bool, error) {
	if b.call.Capture == 0 {
		return false, nil
	}
	capture, err := b.device.CaptureOf(b.call.Stream)
	return capture != b.call.Capture, err
}

func (b *Buffer) awaitTotals() (*Request, error) {
	c := b.call
	counts, err := b.backend.Counts(c)
	totals, mostTokens := counts.Totals, counts.MostTokens
	switch {
	case err != nil:
		b.stage = idle
		return nil, err
	case totals == nil:
		return &Request{Need: NeedsTime}, nil
	}
	c.Totals = make([]int, len(totals))
	for i, total := range totals {
		c.Totals[i] = int(total)
	}
	b.countFailed, b.lastCounted, c.TagsAgree = totals[0] < 0, counts.CallNumber, c.Tag != 0 && counts.TagsAgree
	switch {
	case c.Operation == Barrier:
		return nil, b.end(Complete)
	case b.countFailed:
		return nil, b.startSecondHalf(true)
	case c.Flow == Rings && mostTokens >= 0:
		b.mostTokens = max(b.mostTokens, mostTokens)
		b.holdFaultsOfEarlierCalls()
	}
	b.stage = allocating
	return &Request{Need: NeedsOutputs, Tensors: b.describeCounted(c, mostTokens)}, nil
}

// startSecondHalf moves the rows of a dispatch that has counted them. One that has no outputs for them still has to send
// its own, and to take its peers' out of the rings.
func (b *Buffer) startSecondHalf(drops bool) error {
	c := b.call
	c.Continues, c.Drops = true, drops
	if drops {
		c.Out, c.Room = Rows{}, 0
	}
	return b.launch()
}

// end reports the fault that is due, where the host knows of one.
func (b *Buffer) end(goal Goal) (err error) {
	c, faulted := b.call, b.faulted
	b.stage, b.faulted = idle, false
	if c.Flow == Rings && c.Operation == Dispatch && !c.Repeats {
		b.mostTokens = max(b.mostTokens, c.Shape.Tokens)
	}
	switch {
	case goal != Complete:
		return nil
	case faulted:
		err = b.fault()
	case b.erased != nil:
		return b.erased
	}
	if err == nil && (b.countFailed || b.backend.Settled(c)) {
		err = b.currentFault()
	}
	switch {
	case err != nil:
		return err
	case b.countFailed:
		return errors.New("the call failed, and another thread has been told why")
	case c.Flow == Rings && c.WaitsForCounts: // the routing has run, so its failure need not wait for a later call
		return b.fault()
	}
	return nil
}

// GiveUp follows an error or an interruption in the client of some calls, of which so many have not started. Refusals
// take their place, on a stream and in a flow. SendOwed should follow unless the client must not wait; MakeWay then does
// its work.
func (b *Buffer) GiveUp(unstarted int, stream cuda.Stream, flow Flow, interruptsPass bool) error {
	return b.locked(func() error {
		b.pass, b.owedRefusals, b.wasInterrupted = nil, unstarted, b.wasInterrupted || interruptsPass
		b.refusalStream, b.refusalFlow = stream, flow
		// Routed rows are sent by a dispatch's second half, and packed rows that may stream by the launch that receives.
		c := b.call
		b.owes = unstarted > 0 || b.stage != idle && c.Rings.Depth > 0 && (c.Flow == Slots || c.OnlyCounts())
		return nil
	})
}

// settle does what GiveUp has left, once the current call has ended.
func (b *Buffer) settle(goal Goal) (*Request, error) {
	if b.owedRefusals > 0 {
		b.owedRefusals--
		refusal := &Call{Operation: protocol.Refusal, Flow: b.refusalFlow, Stream: b.refusalStream}
		refusal.Shape.Ranks = b.Ranks
		return nil, b.begin(refusal)
	}
	if !b.wasInterrupted {
		return ended, nil
	}
	if goal != MakeWay {
		return sent, nil
	}
	// The interrupted calls' faults can be forgotten once they have run. A graph capture cannot wait for that, but it
	// follows a sync.
	capture, err := b.device.CaptureOf(b.stream)
	isIdle := capture != 0
	if !isIdle && err == nil {
		isIdle, err = b.device.IsIdle(b.stream)
	}
	if !isIdle && err == nil {
		time.Sleep(time.Millisecond)
		return &Request{Need: NeedsTime}, nil
	}
	b.wasInterrupted = false
	b.forgetFaults()
	return ended, err
}
