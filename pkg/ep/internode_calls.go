package ep

import (
	"fmt"
	"slices"
	"time"

	"moego/pkg/tensor"
)

// start lays out the call's stages. Both ends of a transfer must give the same size, so a call normally checks the
// headers first, which waits on the host. A low-latency or elastic call on a GPU does so only the first time for each
// shape. After that, and in a graph, it is optimistic: it queues the transfer at once.
func (r *internodeBackend) start(c *call, split bool) (received bool, err error) {
	r.stages, r.request, r.staging, r.onSideStream, r.pairing = nil, nil, StagingBuffers{}, false, pairing{}
	r.heedsMask = c.leavesOutRanks(r.config)
	captured, err := r.begin(c)
	switch {
	case err != nil:
		return false, err
	case captured && c.kind == refusalKind: // no peer waits for a call that is only being captured
		return true, nil
	case c.continues && c.elasticDispatch != nil: // its rows have crossed already
		return r.packer.start(c, false)
	}
	optimistic := captured || r.onGPU && r.agreedBefore[c.signature().sizes()]
	toSideStream := job(func() error { return r.useSideStream(c, split) })
	receive := stage{waits: true, try: func() (bool, error) { return r.packer.finish(c) }}

	switch c.kind {
	case dispatchKind, elasticDispatchKind, elasticRepeatKind:
		t := r.messages(c.signature())
		r.insert(r.requestStaging(t, 0), job(func() error { return r.packTokens(c, &r.staging.SendBuffer) }), toSideStream,
			r.open(c, optimistic, func() []stage {
				return []stage{r.cross(c, t, optimistic, r.pairing.partners), job(func() error { return r.forwardTokens(c, &r.staging.ReceiveBuffer) })}
			}), receive)
	case combineKind:
		t := r.messages(c.signature())
		r.insert(r.requestStaging(t, 0), r.tiles(c), job(func() error { return r.stageRows(c) }), toSideStream,
			r.open(c, optimistic, func() []stage {
				return []stage{
					job(func() error { return r.packReturnRegions(c, &r.staging.SendBuffer) }), r.cross(c, t, optimistic, r.pairing.partners),
					job(func() error { return r.unpackRows(c, &r.staging.ReceiveBuffer) }),
				}
			}), receive)
	case elasticCombineKind:
		t := r.messages(c.signature())
		r.insert(r.requestStaging(t, 0), job(func() error { return r.stagePartials(c) }), toSideStream,
			r.open(c, optimistic, func() []stage {
				c.packed = r.staging.ReceiveBuffer
				return []stage{job(func() error { return r.packPartials(c, &r.staging.SendBuffer) }), r.cross(c, t, optimistic, nil)}
			}), receive)
	case barrierKind:
		t := r.messages(c.signature())
		r.insert(r.requestStaging(t, 0), r.open(c, optimistic, func() []stage { return []stage{r.cross(c, t, optimistic, nil)} }), receive)
	case refusalKind:
		r.insert(r.open(c, false, nil))
	case routeKind:
		r.insert(job(func() error { return r.numberForIslands(c) }), r.open(c, false, nil))
	case normalDispatchKind:
		if !c.continues {
			r.insert(r.open(c, false, func() []stage { return r.normalDispatch(c) }))
		} else if r.agreedHeaders != nil {
			r.insert(r.normalDispatch(c)...)
		}
	case normalCombineKind:
		r.insert(r.open(c, false, func() []stage { return r.normalCombine(c) }))
	}
	return false, nil
}

// tiles waits for all of a combine's rows, since they cross in one transfer.
func (r *internodeBackend) tiles(c *call) stage {
	if !c.awaitsTiles() {
		return r.sequence()
	}
	since := time.Now()
	return stage{waits: !r.onGPU, try: func() (bool, error) { return r.awaitTiles(c, since) }}
}

// sequence is a stage that stands for several.
func (r *internodeBackend) sequence(stages ...stage) stage {
	return job(func() error { r.insert(stages...); return nil })
}

// ask hands a request to the caller. A transfer on the CPU ends before the caller comes back, so it waits.
func (r *internodeBackend) ask(request Request, partners []int) stage {
	return stage{waits: !r.onGPU && request.Staging == nil, try: func() (bool, error) {
		r.asked++
		if r.pairwise {
			request.Skip = r.skipped(partners)
		}
		request.Number, request.OnSideStream, r.request = r.asked, r.onSideStream, &request
		return true, nil
	}}
}

func (r *internodeBackend) requestStaging(t transfer, keptBytes int) stage {
	sizes := []int{total(t.send), total(t.receive), keptBytes}
	return r.sequence(r.ask(Request{Staging: sizes}, nil), job(func() error {
		for i, buffer := range []*tensor.View{&r.staging.SendBuffer, &r.staging.ReceiveBuffer, &r.staging.Kept} {
			if buffer.Count() != sizes[i] || buffer.DType != tensor.Uint8 {
				return fmt.Errorf("the call asked for %s bytes, but was given other memory", tensor.List(sizes))
			}
		}
		return nil
	}))
}

// open exchanges the headers, and goes on to the call's body unless it checks them and finds that the ranks do not
// agree.
func (r *internodeBackend) open(c *call, optimistic bool, body func() []stage) stage {
	sizes := slices.Repeat([]int{4 * headerWords(len(r.islands.of))}, len(r.islands.of))
	proceed := job(func() error {
		for theirs, ranks := range r.pairing.queued {
			r.dummyTransfer(c, theirs, ranks)
		}
		// A partner may have masked the rank that differs, and then needs this one's rows.
		if body != nil && (optimistic || r.agreedHeaders != nil || r.pairwise && !c.kind.isNormal()) {
			r.insert(body()...)
		}
		return nil
	})
	return r.sequence(
		job(func() error { return r.writeHeaders(c, optimistic) }),
		stage{waits: !r.onGPU, try: func() (bool, error) { r.watchHeaders(); return true, nil }},
		r.ask(Request{Send: sizes, Receive: sizes, Headers: true}, nil),
		job(func() error { return r.readHeaders(c, optimistic) }),
		stage{waits: !optimistic, try: func() (bool, error) {
			if optimistic {
				return true, nil
			}
			return r.checkHeaders(c)
		}}, proceed)
}

func (r *internodeBackend) checkHeaders(c *call) (done bool, err error) {
	h, seen, err := r.seeHeaders(c)
	r.agreedHeaders = nil
	if !seen || r.lost() {
		return false, err
	}
	record := new(faults) // a refusal has its own error, and a low-latency call's receive finds the same difference
	if c.kind.isNormal() {
		record = r.faults()
	}
	if r.pairwise {
		r.pairing = h.pair()
	}
	if h.agree(record) || len(r.pairing.partners) == h.present() && !c.kind.isNormal() {
		r.agreedHeaders = &h
		if c.kind.hasFixedSize() {
			r.agreedBefore[c.signature().sizes()] = true
		}
	} else if theirs, queued := h.queued(); queued && !r.pairwise {
		r.dummyTransfer(c, theirs, nil)
	}
	return true, nil
}

// dummyTransfer matches a transfer that other ranks have queued for another call, so that they do not hang. Nobody
// reads it.
func (r *internodeBackend) dummyTransfer(c *call, theirs signature, ranks []int) {
	t := r.messages(theirs)
	r.insert(r.requestStaging(t, 0), r.cross(c, t, false, ranks))
}

func (r *internodeBackend) cross(c *call, t transfer, optimistic bool, partners []int) stage {
	stages := []stage{
		job(func() error { return r.watchTransfer(c, true) }), r.ask(Request{Send: t.send, Receive: t.receive}, partners),
		job(func() error { return r.watchTransfer(c, false) }),
	}
	if optimistic { // so reading the headers has started the watch
		stages = stages[1:]
	}
	return r.sequence(stages...)
}

// messages is the transfer of a call that has a fixed size.
func (r *internodeBackend) messages(posted signature) transfer {
	s := posted.shape(len(r.islands.of))
	outward := func(bytes int) transfer {
		size := func(int) int { return bytes }
		return r.islands.outward(size, size)
	}
	switch kind(posted[kindField]) {
	case dispatchKind:
		l, _ := areas{}.dispatchLayout(s, Format(posted[formatField]))
		return outward(s.message(l.rowBytes).bytes)
	case elasticDispatchKind, elasticRepeatKind:
		return outward(s.message(slotBytes(2*s.Hidden, int(posted[topKField]>>topKBits), s.TopK)).bytes)
	case elasticCombineKind:
		return outward(s.Capacity * reductionOf(posted[formatField]).messageSlots(s) * slotBytes(2*s.Hidden, 0, s.TopK)).reversed()
	case barrierKind:
		return outward(tensor.VectorBytes) // nobody reads it, but an optimistic call must transfer something
	}
	t := outward(s.returnRegionBytes())
	t.send[r.islands.rank], t.receive[r.islands.rank] = 0, 0 // its own island's rows are in place
	return t.reversed()
}

// compacted is a staging buffer with a run of slots for each island. See compacted.cuh.
type compacted struct {
	slots     *tensor.View
	slotBytes int
	starts    []int
}

// sizeCompacted sizes a normal-mode transfer from the headers. It returns the outward transfer, each island's first
// slot, and the number of tokens that this rank forwards.
func (r *internodeBackend) sizeCompacted(slotBytes int) (t transfer, starts []int, forwarded int) {
	t = r.islands.outward(
		func(forwarder int) int { return int(r.agreedHeaders.to(forwarder)[islandRowsWord]) },
		func(forwardedRank int) int { return int(r.agreedHeaders.from(forwardedRank)[islandRowsWord]) })
	starts, forwarded = r.islands.starts(t.send), total(t.receive)
	for rank := range t.send {
		t.send[rank], t.receive[rank] = t.send[rank]*slotBytes, t.receive[rank]*slotBytes
	}
	return t, starts, forwarded
}

// onIsland is the part of a call that streams the forwarded tokens through the rings, once prepare has described it.
func (r *internodeBackend) onIsland(c *call, forwarded int, prepare func(part *call) error) stage {
	return job(func() error {
		part := *c
		part.continues, part.shape.Tokens = true, forwarded
		routing := part.routing()
		if c.continues {
			routing.Forwarded = r.staging.Kept
		}
		if forwarded > MaxTokens || routing.Forwarded.Count() != 4*forwarded*len(r.islands.localPeers) {
			return fmt.Errorf("this rank has %d tokens to forward, but may have at most %d, and as many as its handle has", forwarded, MaxTokens)
		}
		positions := tensor.View{DType: tensor.Int32}
		routing.Positions = positions.Matrix(routing.Forwarded.Data, forwarded, len(r.islands.localPeers), len(r.islands.localPeers))
		if err := prepare(&part); err != nil {
			return err
		}
		received, err := r.packer.start(&part, false)
		if !received {
			r.insert(stage{waits: true, try: func() (bool, error) { return r.packer.finish(&part) }})
		}
		return err
	})
}

func (r *internodeBackend) normalDispatch(c *call) []stage {
	slotBytes, routes := c.usedSlotBytes(), c.continues
	if routes {
		slotBytes += tensor.Align(c.shape.Ranks, tensor.VectorBytes)
	}
	t, starts, forwarded := r.sizeCompacted(slotBytes)
	keptBytes := 0
	if routes {
		keptBytes = 4 * forwarded * len(r.islands.localPeers)
	}
	return []stage{
		r.requestStaging(t, keptBytes), job(func() error { return r.compactTokens(c, compacted{&r.staging.SendBuffer, slotBytes, starts}) }),
		r.cross(c, t, false, nil),
		r.onIsland(c, forwarded, func(part *call) error {
			part.packed = r.staging.ReceiveBuffer.Matrix(r.staging.ReceiveBuffer.Data, forwarded, slotBytes, slotBytes)
			if routes {
				return r.numberForLocalPeers(part)
			}
			return nil
		}),
	}
}

// normalCombine has each forwarder sum its island's rows for a token, so that one row comes back from each island.
func (r *internodeBackend) normalCombine(c *call) []stage {
	slotBytes := tensor.Align(c.rows.rowBytes+4*c.shape.TopK, tensor.VectorBytes)
	t, starts, forwarded := r.sizeCompacted(slotBytes)
	return []stage{
		r.requestStaging(t.reversed(), 0),
		r.onIsland(c, forwarded, func(part *call) error {
			g, sendBuffer := &part.normalCombine, &r.staging.SendBuffer
			g.Biases = [2]tensor.View{}
			g.Sums.Values = g.Sums.Values.Matrix(sendBuffer.Data, forwarded, c.shape.Hidden, slotBytes/2)
			if forwarded > 0 && c.shape.TopK > 0 {
				g.Sums.TopKWeights = g.Sums.TopKWeights.Matrix(sendBuffer.At(0, 0, c.rows.rowBytes), forwarded, c.shape.TopK, slotBytes/4)
			}
			return nil
		}),
		r.cross(c, t.reversed(), false, nil), job(func() error { return r.sumCompacted(c, compacted{&r.staging.ReceiveBuffer, slotBytes, starts}) }),
	}
}
