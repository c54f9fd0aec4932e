package internode

import (
	"fmt"
	"slices"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// step is a part of a call. It runs again until it is done, and a request that it makes is served before anything else
// runs. A goroutine could keep the call's place instead, but would add two wake-ups of a thread to every request.
type step struct {
	run            func(*Backend, *protocol.Call) (done bool, err error)
	waits          func(*Backend, *protocol.Call) bool // for peers, so that a call that only sends stops before it
	needsAgreement bool                                // or else it is left out
}

func always(*Backend, *protocol.Call) bool               { return true }
func onCPU(r *Backend, _ *protocol.Call) bool            { return !r.onGPU }
func unlessOptimistic(_ *Backend, c *protocol.Call) bool { return !c.Optimistic }
func forGEMM(r *Backend, c *protocol.Call) bool          { return !r.onGPU && c.Progress.Present() }

// job is a step that is done once it has run.
type job = func(*Backend, *protocol.Call) error

func do(run job) step {
	return step{run: func(r *Backend, c *protocol.Call) (bool, error) { return true, run(r, c) }}
}

func ifAgreed(run job) step { return step{run: do(run).run, needsAgreement: true} }

var (
	stageMessages = do((*Backend).stageMessages)
	onSideStream  = do(func(r *Backend, c *protocol.Call) error { return r.useSideStream(c, c.Split) })
	// A transfer on the CPU ends before the call's client comes back, so it waits.
	sendHeaders  = step{run: do((*Backend).sendHeaders).run, waits: onCPU}
	readHeaders  = do((*Backend).ReadHeaders)
	checkHeaders = step{run: (*Backend).checkHeaders, waits: unlessOptimistic}
	sendRows     = ifAgreed((*Backend).sendRows)
	endRows      = ifAgreed(func(r *Backend, c *protocol.Call) error { return r.WatchTransfer(c, false) })
	sendDummies  = step{run: (*Backend).sendDummies}
	receive      = step{run: func(r *Backend, c *protocol.Call) (bool, error) { return r.Packer.Finish(c) }, waits: always}
	awaitRings   = step{run: (*Backend).awaitRings, waits: always, needsAgreement: true}
)

// The steps of each kind of call.
var (
	slotsDispatch = []step{
		stageMessages, do((*Backend).PackTokens), onSideStream, sendHeaders, readHeaders, checkHeaders,
		sendRows, endRows, ifAgreed((*Backend).ForwardTokens), sendDummies, receive,
	}
	slotsCombine = []step{
		stageMessages, {run: (*Backend).StagePartials, waits: forGEMM}, onSideStream, sendHeaders, readHeaders, checkHeaders,
		ifAgreed((*Backend).PackPartials), sendRows, endRows, sendDummies, receive,
	}
	barrier = []step{stageMessages, sendHeaders, readHeaders, checkHeaders, sendRows, endRows, sendDummies, receive}
	refusal = []step{sendHeaders, readHeaders, checkHeaders, sendDummies}

	ringsRoute = []step{do((*Backend).NumberForIslands), sendHeaders, readHeaders, checkHeaders, sendDummies}
	ringsRows  = []step{
		ifAgreed((*Backend).stageCompacted), ifAgreed((*Backend).CompactTokens), sendRows, endRows,
		ifAgreed((*Backend).forwardThroughRings), awaitRings,
	}
	ringsRepeat = slices.Concat([]step{sendHeaders, readHeaders, checkHeaders}, ringsRows, []step{sendDummies})
	// Each forwarder sums its island's rows for a token, so that one row comes back from each island.
	ringsCombine = []step{
		sendHeaders, readHeaders, checkHeaders, ifAgreed((*Backend).stageCompacted), ifAgreed((*Backend).sumThroughRings), awaitRings,
		sendRows, endRows, ifAgreed((*Backend).SumCompacted), sendDummies,
	}
)

func stepsOf(c *protocol.Call) []step {
	switch {
	case c.Operation == protocol.Refusal:
		return refusal
	case c.Operation == protocol.Barrier:
		return barrier
	case c.Flow == protocol.Slots && c.Operation == protocol.Dispatch:
		return slotsDispatch
	case c.Flow == protocol.Slots:
		return slotsCombine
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

func (r *Backend) askForStaging(purpose string, t protocol.Transfer, sendBuffer, receiveBuffer *tensor.View) {
	*sendBuffer = tensor.Describe(purpose+" to send", r.config.Device, tensor.Uint8, protocol.Total(t.Send))
	*receiveBuffer = tensor.Describe(purpose+" to receive", r.config.Device, tensor.Uint8, protocol.Total(t.Receive))
	r.request = &protocol.Request{Need: protocol.NeedsStaging, Tensors: []*tensor.View{sendBuffer, receiveBuffer}, OnSideStream: r.onSideStream}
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
	r.askForTransfer(protocol.Transfer{Send: sizes, Receive: sizes}, nil)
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

func (r *Backend) sendRows(c *protocol.Call) error {
	partners := r.pairing.partners
	if c.Flow == protocol.Rings {
		partners = nil
	}
	r.askForTransfer(r.transfer, partners)
	if c.Optimistic { // so reading the headers has started the watch
		return nil
	}
	return r.WatchTransfer(c, true)
}

// sendDummies matches the transfers that other ranks have queued for other calls, so that they do not hang. Nobody reads
// them.
func (r *Backend) sendDummies(c *protocol.Call) (done bool, err error) {
	switch queued := r.pairing.queued; {
	case len(queued) > 0 && !r.dummyIsStaged:
		r.dummyIsStaged = true
		r.askForStaging("dummies", queued[0].signature.Messages(r.islands), new(tensor.View), new(tensor.View))
		return false, nil
	case len(queued) > 0:
		r.pairing.queued, r.dummyIsStaged = queued[1:], len(queued) == 1
		r.askForTransfer(queued[0].signature.Messages(r.islands), queued[0].ranks)
		return false, r.WatchTransfer(c, true)
	case r.dummyIsStaged:
		return endRows.run(r, c)
	}
	return true, nil
}

// stageMessages is for a call through slots. messages.cuh describes what that sends.
func (r *Backend) stageMessages(c *protocol.Call) error {
	r.transfer = c.Signature().Messages(r.islands)
	r.askForStaging("rows", r.transfer, &c.ToSend, &c.Received)
	return nil
}

// Calls through the rings. compacted.cuh describes what they send.

// stageCompacted sizes the transfer from the headers.
func (r *Backend) stageCompacted(c *protocol.Call) error {
	h, localPeers := r.agreedHeaders, len(r.islands.LocalPeers)
	t := r.islands.Outward(
		func(forwarder int) int { return int(h.To(forwarder)[protocol.IslandRowsWord]) },
		func(forwardedRank int) int { return int(h.From(forwardedRank)[protocol.IslandRowsWord]) })
	forwarded := protocol.Total(t.Receive)
	c.IslandStarts = r.islands.Starts(t.Send)
	for rank := range t.Send {
		t.Send[rank] *= c.CompactedSlotBytes()
		t.Receive[rank] *= c.CompactedSlotBytes()
	}
	r.transfer = t
	if c.Operation == protocol.Combine {
		r.transfer = t.Reversed()
	}
	r.askForStaging("rows", r.transfer, &c.ToSend, &c.Received)
	if c.Continues {
		c.Handle.Forwarded = tensor.Describe("forwarded", r.config.Device, tensor.Int32, forwarded, localPeers)
		r.request.Tensors = append(r.request.Tensors, &c.Handle.Forwarded)
	}
	if forwarded > protocol.MaxTokens || c.Handle.Forwarded.Count() != forwarded*localPeers {
		return fmt.Errorf("this rank has %d tokens to forward, but may have at most %d, and as many as its handle has", forwarded, protocol.MaxTokens)
	}
	return nil
}

// forwardersPart is the call as this island's ranks make it, for the tokens that they forward.
func forwardersPart(c *protocol.Call) *protocol.Call {
	part := *c
	part.Continues, part.Handle.Positions, part.Shape.Tokens = true, c.Handle.Forwarded, c.Handle.Forwarded.Size(-2)
	part.Forwards, part.Biases = true, [2]tensor.View{}
	return &part
}

func (r *Backend) forwardThroughRings(c *protocol.Call) error {
	part := forwardersPart(c)
	if c.Continues {
		if err := r.NumberForLocalPeers(part); err != nil {
			return err
		}
	}
	return r.startOnIsland(part)
}

func (r *Backend) sumThroughRings(c *protocol.Call) error {
	part, slotBytes := forwardersPart(c), c.CompactedSlotBytes()
	sums, forwarded := &part.Out, part.Shape.Tokens
	sums.Values = sums.Values.Matrix(c.ToSend.Data, forwarded, c.Shape.Hidden, slotBytes/2)
	if forwarded > 0 && c.ReturnsWeights() {
		sums.TopKWeights = sums.TopKWeights.Matrix(c.ToSend.At(0, 0, c.Row.ValueBytes), forwarded, c.Shape.TopK, slotBytes/4)
	}
	return r.startOnIsland(part)
}

func (r *Backend) startOnIsland(part *protocol.Call) error {
	received, err := r.Packer.Start(part)
	if !received {
		r.onIsland = part
	}
	return err
}

func (r *Backend) awaitRings(*protocol.Call) (bool, error) {
	if r.onIsland == nil {
		return true, nil
	}
	return r.Packer.Finish(r.onIsland)
}
