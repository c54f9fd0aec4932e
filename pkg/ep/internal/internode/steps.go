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
func unlessOptimistic(r *Backend, _ *protocol.Call) bool { return !r.optimistic }
func forGEMM(r *Backend, c *protocol.Call) bool          { return !r.onGPU && c.Progress.Present() }

var (
	// A transfer on the CPU ends before the call's client comes back, so it waits.
	exchangeHeaders = []step{
		{run: (*Backend).sendHeaders, waits: onCPU}, {run: (*Backend).readHeaders}, {run: (*Backend).checkHeaders, waits: unlessOptimistic},
	}
	exchangeRows = ifAgreed((*Backend).sendRows, (*Backend).endRows)
	matchOthers  = do((*Backend).sendDummies)
	receive      = []step{{run: (*Backend).receive, waits: always}}
	awaitRings   = []step{{run: (*Backend).awaitRings, waits: always, needsAgreement: true}}

	slotsDispatch = slices.Concat(
		do((*Backend).stageMessages, (*Backend).packTokens, (*Backend).moveToSideStream),
		exchangeHeaders, exchangeRows, ifAgreed((*Backend).forwardTokens), matchOthers, receive)
	slotsCombine = slices.Concat(
		do((*Backend).stageMessages), []step{{run: (*Backend).StagePartials, waits: forGEMM}}, do((*Backend).moveToSideStream),
		exchangeHeaders, ifAgreed((*Backend).packPartials), exchangeRows, matchOthers, receive)
	barrier = slices.Concat(do((*Backend).stageMessages), exchangeHeaders, exchangeRows, matchOthers, receive)
	refusal = slices.Concat(exchangeHeaders, matchOthers)

	ringsRoute = slices.Concat(do((*Backend).numberForIslands), exchangeHeaders, matchOthers)
	ringsRows  = slices.Concat(
		ifAgreed((*Backend).stageCompacted, (*Backend).compactTokens), exchangeRows, ifAgreed((*Backend).forwardThroughRings), awaitRings)
	ringsRepeat = slices.Concat(exchangeHeaders, ringsRows, matchOthers)
	// Each forwarder sums its island's rows for a token, so that one row comes back from each island.
	ringsCombine = slices.Concat(
		exchangeHeaders, ifAgreed((*Backend).stageCompacted, (*Backend).sumThroughRings), awaitRings,
		exchangeRows, ifAgreed((*Backend).sumCompacted), matchOthers)
)

func do(runs ...func(*Backend, *protocol.Call) (bool, error)) (steps []step) {
	for _, run := range runs {
		steps = append(steps, step{run: run})
	}
	return steps
}

func ifAgreed(runs ...func(*Backend, *protocol.Call) (bool, error)) []step {
	steps := do(runs...)
	for i := range steps {
		steps[i].needsAgreement = true
	}
	return steps
}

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

func (r *Backend) sendHeaders(c *protocol.Call) (bool, error) {
	sizes := slices.Repeat([]int{4 * protocol.HeaderWords(r.config.Ranks)}, r.config.Ranks)
	r.askForTransfer(protocol.Transfer{Send: sizes, Receive: sizes}, nil)
	r.request.OfHeaders = true
	return true, r.WriteHeaders(c, r.optimistic)
}

func (r *Backend) readHeaders(c *protocol.Call) (bool, error) {
	return true, r.ReadHeaders(c, r.optimistic)
}

func (r *Backend) checkHeaders(c *protocol.Call) (done bool, err error) {
	if r.optimistic {
		return true, nil
	}
	h, seen, err := r.SeeHeaders(c)
	r.agreedHeaders = nil
	if !seen || r.lost() {
		return false, err
	}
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

func (r *Backend) sendRows(c *protocol.Call) (bool, error) {
	partners := r.pairing.partners
	if c.Flow == protocol.Rings {
		partners = nil
	}
	r.askForTransfer(r.transfer, partners)
	if r.optimistic { // so reading the headers has started the watch
		return true, nil
	}
	return true, r.WatchTransfer(c, true)
}

func (r *Backend) endRows(c *protocol.Call) (bool, error) { return true, r.WatchTransfer(c, false) }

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
		return r.endRows(c)
	}
	return true, nil
}

// Calls through slots. messages.cuh describes what they send.

func (r *Backend) stageMessages(c *protocol.Call) (bool, error) {
	r.transfer = c.Signature().Messages(r.islands)
	r.askForStaging("rows", r.transfer, &r.sendBuffer, &r.receiveBuffer)
	return true, nil
}

func (r *Backend) moveToSideStream(c *protocol.Call) (bool, error) {
	return true, r.useSideStream(c, c.Split)
}

func (r *Backend) packTokens(c *protocol.Call) (bool, error) {
	return true, r.PackTokens(c, &r.sendBuffer)
}

func (r *Backend) forwardTokens(c *protocol.Call) (bool, error) {
	return true, r.ForwardTokens(c, &r.receiveBuffer)
}

func (r *Backend) packPartials(c *protocol.Call) (bool, error) {
	return true, r.PackPartials(c, &r.sendBuffer)
}

func (r *Backend) receive(c *protocol.Call) (bool, error) {
	c.Staged = r.receiveBuffer
	return r.Packer.Finish(c)
}

// Calls through the rings. compacted.cuh describes what they send.

func (r *Backend) numberForIslands(c *protocol.Call) (bool, error) {
	return true, r.NumberForIslands(c)
}

// compactedSlotBytes has room, while routing, for the token's row of InRank.
func compactedSlotBytes(c *protocol.Call) int {
	if c.Continues {
		return int(c.Rings.UsedBytes) + tensor.Align(c.Shape.Ranks, tensor.VectorBytes)
	}
	return int(c.Rings.UsedBytes)
}

// stageCompacted sizes the transfer from the headers.
func (r *Backend) stageCompacted(c *protocol.Call) (bool, error) {
	h, localPeers := r.agreedHeaders, len(r.islands.LocalPeers)
	t := r.islands.Outward(
		func(forwarder int) int { return int(h.To(forwarder)[protocol.IslandRowsWord]) },
		func(forwardedRank int) int { return int(h.From(forwardedRank)[protocol.IslandRowsWord]) })
	forwarded := protocol.Total(t.Receive)
	r.starts = r.islands.Starts(t.Send)
	for rank := range t.Send {
		t.Send[rank] *= compactedSlotBytes(c)
		t.Receive[rank] *= compactedSlotBytes(c)
	}
	r.transfer = t
	if c.Operation == protocol.Combine {
		r.transfer = t.Reversed()
	}
	r.askForStaging("rows", r.transfer, &r.sendBuffer, &r.receiveBuffer)
	if c.Continues {
		c.Handle.Forwarded = tensor.Describe("forwarded", r.config.Device, tensor.Int32, forwarded, localPeers)
		r.request.Tensors = append(r.request.Tensors, &c.Handle.Forwarded)
	}
	if forwarded > protocol.MaxTokens || c.Handle.Forwarded.Count() != forwarded*localPeers {
		return true, fmt.Errorf("this rank has %d tokens to forward, but may have at most %d, and as many as its handle has", forwarded, protocol.MaxTokens)
	}
	return true, nil
}

func (r *Backend) compacted(c *protocol.Call, slots *tensor.View) protocol.Compacted {
	return protocol.Compacted{Slots: slots, SlotBytes: compactedSlotBytes(c), Starts: r.starts}
}

func (r *Backend) compactTokens(c *protocol.Call) (bool, error) {
	return true, r.CompactTokens(c, r.compacted(c, &r.sendBuffer))
}

func (r *Backend) sumCompacted(c *protocol.Call) (bool, error) {
	return true, r.SumCompacted(c, r.compacted(c, &r.receiveBuffer))
}

// forwardersPart is the call as this island's ranks make it, for the tokens that they forward.
func forwardersPart(c *protocol.Call) *protocol.Call {
	part := *c
	part.Continues, part.Handle.Positions, part.Shape.Tokens = true, c.Handle.Forwarded, c.Handle.Forwarded.Size(-2)
	return &part
}

func (r *Backend) forwardThroughRings(c *protocol.Call) (bool, error) {
	part, slotBytes := forwardersPart(c), compactedSlotBytes(c)
	part.Staged = r.receiveBuffer.Matrix(r.receiveBuffer.Data, part.Shape.Tokens, slotBytes, slotBytes)
	if c.Continues {
		if err := r.NumberForLocalPeers(part); err != nil {
			return true, err
		}
	}
	return r.startOnIsland(part)
}

func (r *Backend) sumThroughRings(c *protocol.Call) (bool, error) {
	part, slotBytes := forwardersPart(c), compactedSlotBytes(c)
	sums, forwarded := &part.Out, part.Shape.Tokens
	part.Biases = [2]tensor.View{}
	sums.Values = sums.Values.Matrix(r.sendBuffer.Data, forwarded, c.Shape.Hidden, slotBytes/2)
	if forwarded > 0 && c.ReturnsWeights() {
		sums.TopKWeights = sums.TopKWeights.Matrix(r.sendBuffer.At(0, 0, c.Row.ValueBytes), forwarded, c.Shape.TopK, slotBytes/4)
	}
	return r.startOnIsland(part)
}

func (r *Backend) startOnIsland(part *protocol.Call) (bool, error) {
	received, err := r.Packer.Start(part)
	if !received {
		r.onIsland = part
	}
	return true, err
}

func (r *Backend) awaitRings(*protocol.Call) (bool, error) {
	if r.onIsland == nil {
		return true, nil
	}
	return r.Packer.Finish(r.onIsland)
}
