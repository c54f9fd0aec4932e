package internode

import (
	"slices"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// step is a part of a call. It runs again until it is done, and a request that it makes is served before anything else
// runs. A goroutine could keep the call's place instead, but would add two wake-ups of a thread to every request.
type step struct {
	run     func(*Backend, *protocol.Call) (done bool, err error)
	waits   func(*Backend, *protocol.Call) bool // for peers, so that a call that only sends stops before it
	applies func(*Backend, *protocol.Call) bool // or else it is left out
}

func always(*Backend, *protocol.Call) bool               { return true }
func onCPU(r *Backend, _ *protocol.Call) bool            { return !r.onGPU }
func unlessOptimistic(_ *Backend, c *protocol.Call) bool { return !c.Optimistic }
func forGEMM(r *Backend, c *protocol.Call) bool          { return !r.onGPU && c.Progress.Present() }
func agreed(r *Backend, _ *protocol.Call) bool           { return r.movesRows }
func isSplit(_ *Backend, c *protocol.Call) bool          { return c.Split }
func isDirect(r *Backend, _ *protocol.Call) bool         { return r.slotIslands.IsDirect }

// job is a step that is done once it has run.
type job = func(*Backend, *protocol.Call) error

func do(run job) step {
	return step{run: func(r *Backend, c *protocol.Call) (bool, error) { return true, run(r, c) }}
}

func doIf(applies func(*Backend, *protocol.Call) bool, run job) step {
	return step{run: do(run).run, applies: applies}
}

func enterSideStream(r *Backend, _ *protocol.Call) error { return r.enterSideStream() }

// The watch gives each transfer its deadline. It also masks, or fails for, the peers whose transfers have been given up.
func startWatch(r *Backend, c *protocol.Call) error { return r.WatchTransfer(c, true) }
func endWatch(r *Backend, c *protocol.Call) error   { return r.WatchTransfer(c, false) }

var (
	stageMessages = do((*Backend).stageMessages)
	stagePartials = step{run: (*Backend).StagePartials, waits: forGEMM}
	onSideStream  = doIf(isSplit, enterSideStream)
	// A transfer on the CPU ends before the call's client comes back, so it waits.
	sendHeaders  = step{run: do((*Backend).sendHeaders).run, waits: onCPU}
	readHeaders  = do((*Backend).ReadHeaders)
	checkHeaders = step{run: (*Backend).checkHeaders, waits: unlessOptimistic}
	// Reading the headers has started the watch of an optimistic call.
	watchIfChecked = doIf(func(r *Backend, c *protocol.Call) bool { return r.movesRows && !c.Optimistic }, startWatch)
	sendRows       = doIf(agreed, (*Backend).sendRows)
	endRows        = doIf(agreed, endWatch)
	forward        = doIf(agreed, (*Backend).ForwardTokens)
	packPartials   = doIf(agreed, (*Backend).PackPartials)
	sendDummies    = step{run: (*Backend).sendDummies}
	receive        = step{run: func(r *Backend, c *protocol.Call) (bool, error) { return r.Packer.Finish(c) }, waits: always}
)

// The steps of each kind of call.
var (
	slotsDispatch = []step{
		stageMessages, do((*Backend).PackTokens), doIf(isDirect, (*Backend).SendOwnTokens), onSideStream,
		sendHeaders, readHeaders, checkHeaders, watchIfChecked, sendRows, endRows, forward, sendDummies, receive,
	}
	// Messages that fit the tokens can be staged only once the headers have come.
	fittedDispatch = []step{
		sendHeaders, readHeaders, checkHeaders, stageMessages, do((*Backend).PackTokens),
		watchIfChecked, sendRows, endRows, forward, sendDummies, receive,
	}
	// The watch after the weights masks the peers that have been dropped meanwhile, and then times the rows.
	paddedCombine = []step{
		stageMessages, do((*Backend).PackWeights), stagePartials, onSideStream, sendHeaders, readHeaders, checkHeaders,
		watchIfChecked, doIf(agreed, (*Backend).sendWeights), doIf(agreed, startWatch), packPartials, sendRows, endRows, sendDummies, receive,
	}
	packedCombine = []step{
		stageMessages, stagePartials, onSideStream, sendHeaders, readHeaders, checkHeaders, packPartials,
		watchIfChecked, sendRows, endRows, sendDummies, receive,
	}
	fittedCombine = []step{
		stagePartials, sendHeaders, readHeaders, checkHeaders, stageMessages, packPartials,
		watchIfChecked, sendRows, endRows, sendDummies, receive,
	}
	barrier = []step{stageMessages, sendHeaders, readHeaders, checkHeaders, watchIfChecked, sendRows, endRows, sendDummies, receive}
	refusal = []step{sendHeaders, readHeaders, checkHeaders, sendDummies}

	ringsRoute = []step{do((*Backend).NumberForIslands), sendHeaders, readHeaders, checkHeaders, sendDummies}
	// A round's rows cross the network before they stream, and in a combine after. Each forwarder then sums its island's
	// rows for a token, so that one row comes back from each island.
	ringsRows    = slices.Concat([]step{doIf(agreed, (*Backend).stageCompacted), doIf(agreed, (*Backend).CompactTokens)}, rounds(+1))
	ringsRepeat  = slices.Concat([]step{sendHeaders, readHeaders, checkHeaders}, ringsRows, []step{sendDummies})
	ringsCombine = slices.Concat(
		[]step{sendHeaders, readHeaders, checkHeaders, doIf(agreed, (*Backend).stageCompacted), doIf(agreed, (*Backend).RenumberForCombine)},
		rounds(-1), []step{doIf(agreed, (*Backend).SumCompacted), sendDummies})
)

func stepsOf(c *protocol.Call) []step {
	switch {
	case c.Operation == protocol.Refusal:
		return refusal
	case c.Operation == protocol.Barrier:
		return barrier
	case c.Operation == protocol.Dispatch && c.FitsTokens:
		return fittedDispatch
	case c.Operation == protocol.Dispatch && c.Flow == protocol.Slots:
		return slotsDispatch
	case c.FitsTokens:
		return fittedCombine
	case c.IsPadded():
		return paddedCombine
	case c.Flow == protocol.Slots:
		return packedCombine
	case c.Operation == protocol.Combine:
		return ringsCombine
	case c.Repeats:
		return ringsRepeat
	case c.Continues:
		return ringsRows
	}
	return ringsRoute
}

// What every call does.

func (r *Backend) askForStaging(staging *tensor.View, bytes int) {
	*staging = tensor.Describe("staging", r.config.Device, tensor.Uint8, bytes)
	r.request = &protocol.Request{Need: protocol.NeedsStaging, Tensors: []*tensor.View{staging}, OnSideStream: r.onSideStream}
}

// askForTransfer leaves out no rank that has a communicator, unless some partners are given.
func (r *Backend) askForTransfer(t protocol.Transfer, partners []int) {
	r.request = &protocol.Request{Need: protocol.NeedsTransfer, Transfer: t, OnSideStream: r.onSideStream}
	if r.pairwise {
		r.request.Skip = r.skipped(partners)
	}
}

func (r *Backend) sendHeaders(c *protocol.Call) error {
	sizes := slices.Repeat([]int{4 * protocol.HeaderWords(r.config.Ranks)}, r.config.Ranks)
	r.askForTransfer(protocol.Transfer{Send: sizes, Receive: sizes, ReceiveAt: protocol.Total(sizes)}, nil)
	r.request.OfHeaders = true
	return r.WriteHeaders(c)
}

func (r *Backend) checkHeaders(c *protocol.Call) (done bool, err error) {
	if c.Optimistic {
		return true, nil
	}
	seen, err := r.AwaitHeaders(c)
	r.agreedHeaders = nil
	if !seen || r.lost() {
		return false, err
	}
	h := r.Watch().CopyHeaders(r.config.Ranks)
	throughRings := c.Flow == protocol.Rings && c.Operation != protocol.Refusal
	faults := new(protocol.Faults) // a refusal has its own error, and the receive of a call through slots finds the same difference
	if throughRings {
		faults = r.device.Faults()
	}
	if r.pairwise {
		r.pairing = pair(h)
	}
	if h.Agree(faults) || len(r.pairing.partners) == h.Present() && !throughRings {
		r.agreedHeaders = &h
		if c.HasFixedSize() {
			r.agreedBefore[c.Signature().Sizes()] = true
		}
	} else if theirs, queued := h.Queued(); queued && !r.pairwise {
		r.pairing.queued = []queuedTransfer{{signature: theirs}}
	}
	// A partner may have masked the rank that differs, and then needs this one's rows.
	r.movesRows = r.agreedHeaders != nil || r.pairwise && !throughRings
	return true, nil
}

// sendDummies matches the transfers that other ranks have queued for other calls, so that they do not hang. Nobody reads
// them.
func (r *Backend) sendDummies(c *protocol.Call) (done bool, err error) {
	queued := r.pairing.queued
	switch {
	case len(r.dummies) > 0:
		r.askForTransfer(r.dummies[0], queued[0].ranks)
		r.dummies, r.hasSentDummies = r.dummies[1:], true
		if len(r.dummies) == 0 {
			r.pairing.queued = queued[1:]
		}
		return false, r.WatchTransfer(c, true)
	case len(queued) > 0:
		messages := protocol.MessagesOf(queued[0].signature, r.slotIslands, nil)
		r.dummies = messages.Transfers()
		r.askForStaging(new(tensor.View), messages.PartialsAt)
		return false, nil
	case r.hasSentDummies:
		return true, endWatch(r, c)
	}
	return true, nil
}

// Calls through slots. messages.cuh describes what they send.

func (r *Backend) stageMessages(c *protocol.Call) error {
	var tokens []int
	switch {
	case c.FitsTokens && r.agreedHeaders == nil: // nothing will cross
		tokens = make([]int, r.config.Ranks)
		tokens[r.config.Rank] = c.Shape.Tokens
	case c.FitsTokens && r.agreedHeaders.AllFitTokens():
		tokens = r.agreedHeaders.Tokens()
	}
	c.Messages = protocol.MessagesOf(c.Signature(), r.slotIslands, tokens)
	r.askForStaging(&c.Staging, c.Messages.Bytes)
	return nil
}

func (r *Backend) sendWeights(c *protocol.Call) error {
	r.askForTransfer(c.Messages.Weights, r.pairing.partners)
	return nil
}

func (r *Backend) sendRows(c *protocol.Call) error {
	r.askForTransfer(c.Messages.Rows, r.pairing.partners)
	return nil
}
