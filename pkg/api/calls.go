package api

import (
	"errors"
	"iter"
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// Every exchange call and every collective pass of a layer goes the same way. An entry named Start* takes its arguments,
// and Python then answers Continue's needs until there are none.

// buffer has what Python's calls on an ep.Buffer keep between entries. Python makes them one at a time.
type buffer struct {
	*ep.Buffer
	call    ep.Call
	outputs []*tensor.View // of the planned call
	request *ep.Request    // the last one

	// A ticket stands for one call of Python's, which may be several of the exchange's.
	ticket, callsBefore int

	// A pass is straight-line code, which runs as a coroutine. That costs no wake-up, but only the thread that has started
	// it may resume or stop it. So Python does either before its call returns, or else the pass is just dropped.
	resumePass func() (*ep.Request, bool)
	stopPass   func()
	passErr    error
}

// onCall is the start of the arguments of an entry that makes one call. They end with its outputs, if Python has guessed
// those from the last call, so that a short call crosses only once.
type onCall struct {
	onBuffer
	Ticket int
	Goal   ep.Goal
	Pauses bool // even if the guess is right, because Python has streams to order first
}

// isPlanned is the need of a call that waits for StartPlanned.
//
//python:export
const isPlanned ep.Need = -1

func (b *buffer) newCall(operation ep.Operation, flow ep.Flow, stream frame.CurrentStream) *ep.Call {
	b.call = ep.Call{}
	b.call.Operation, b.call.Flow, b.call.Stream = operation, flow, cuda.Stream(stream)
	return &b.call
}

func (b *buffer) planAndStart(a *onCall, guessed []tensor.View) (_ ep.Need, err error) {
	if b.outputs, err = b.Plan(&b.call, b.outputs[:0]); err != nil {
		return 0, err
	}
	return b.startIfProvided(a, guessed)
}

func (b *buffer) startIfProvided(a *onCall, outputs []tensor.View) (ep.Need, error) {
	if a.Pauses || !provide(b.outputs, outputs) {
		return isPlanned, nil
	}
	b.call.Split = a.Goal != ep.Complete
	b.ticket, b.callsBefore, b.resumePass = a.Ticket, b.Calls(), nil
	if err := b.Start(&b.call); err != nil {
		return 0, err
	}
	return b.next(a.Goal)
}

// provide gives descriptions the memory of the tensors that Python has allocated, if those fit.
func provide(described []*tensor.View, given []tensor.View) bool {
	if !slices.EqualFunc(described, given, fits) {
		return false
	}
	for i := range given {
		described[i].Data = given[i].Data
	}
	return true
}

func fits(described *tensor.View, given tensor.View) bool {
	same := described.DType == given.DType && described.Device == given.Device && described.Dims == given.Dims
	for i, size := range described.Shape[:described.Dims] {
		same = same && size == given.Shape[i] && (size <= 1 || described.Strides[i] == given.Strides[i])
	}
	return same
}

var errOtherMemory = errors.New("internal error in moego: a call was given other memory than it asked for")

// FastPlannedOutputs describes those of the call that is planned.
func FastPlannedOutputs(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) ([]*tensor.View, error) { return b.outputs, nil })
}

// StartPlanned gives that call its outputs. Without a stream it runs on the one that was current when it was planned.
func StartPlanned(address int64) int64 {
	type arguments struct {
		onCall
		Stream  frame.Optional[int]
		Outputs []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		if a.Stream.Present {
			b.call.Stream = cuda.Stream(a.Stream.Value)
		}
		need, err := b.startIfProvided(&a.onCall, a.Outputs)
		if need == isPlanned {
			return 0, errOtherMemory
		}
		return need, err
	})
}

// Continue takes the buffer's calls towards a goal, and returns what they need next. It is given the number of the last
// transfer that has been served, and any tensors that were asked for.
func Continue(address int64) int64 {
	type arguments struct {
		onBuffer
		Goal    ep.Goal
		Served  int
		Tensors []tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (ep.Need, error) {
		switch request := b.request; {
		case len(a.Tensors) > 0 && !provide(request.Tensors, a.Tensors):
			return 0, errOtherMemory
		case len(a.Tensors) > 0 || request != nil && request.Need == ep.NeedsTransfer && request.Number == a.Served:
			request.Served = true
		}
		return b.next(a.Goal)
	})
}

func (b *buffer) next(goal ep.Goal) (need ep.Need, err error) {
	if b.resumePass == nil || goal != ep.Complete {
		b.resumePass = nil
		b.request, err = b.Next(goal)
	} else if b.request, _ = b.resumePass(); b.request == nil {
		b.resumePass, err = nil, b.passErr
	}
	if b.request == nil {
		return ep.NeedsNothing, err
	}
	return b.request.Need, err
}

// yieldingClient hands a pass's requests to Python.
type yieldingClient func(*ep.Request) bool

func (yield yieldingClient) Serve(request *ep.Request) error {
	if !yield(request) {
		return errors.New("the pass was given up")
	}
	return nil
}

func (b *buffer) startPass(ticket int, settings moe.GroupSettings, pass func(*moe.Group) error) (ep.Need, error) {
	b.ticket, b.callsBefore = ticket, b.Calls()
	b.resumePass, b.stopPass = iter.Pull(func(yield func(*ep.Request) bool) {
		b.passErr = pass(&moe.Group{Buffer: b.Buffer, Client: yieldingClient(yield), GroupSettings: settings})
	})
	return b.next(ep.Complete)
}

// FastRequestedTensors describes the outputs or the staging that are needed.
func FastRequestedTensors(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) ([]*tensor.View, error) { return b.request.Tensors, nil })
}

// FastTotals returns what a dispatch has waited for: each local expert's count, the rows of the two packed layouts, and
// the most tokens on any rank.
func FastTotals(address int64) int64 {
	type totals struct {
		Counts                             []int
		Arrivals, ExpandedRows, MostTokens int
	}
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (totals, error) {
		h := &b.call.Handle
		return totals{b.call.Totals[1:], h.Arrivals, h.ExpandedRows, h.MostTokens}, nil
	})
}

// GiveUp follows an exception in a call of Python's that was to make so many of the exchange's. Refusals take the place
// of those that have not started. It says whether any has.
func GiveUp(address int64) int64 {
	type arguments struct {
		onStream
		Ticket, Calls  int
		Flow           ep.Flow
		InterruptsPass bool
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (anyHasStarted bool, _ error) {
		started := 0
		if a.Ticket == b.ticket {
			started = b.Calls() - b.callsBefore
			if b.resumePass != nil {
				b.stopPass()
			}
		}
		b.resumePass = nil
		return started > 0, b.GiveUp(max(0, a.Calls-started), a.Stream, a.Flow, a.InterruptsPass)
	})
}
