package ep

import (
	"fmt"
	"slices"
	"time"

	"moego/pkg/tensor"
)

// start lays out the call's stages. Both ends of a transfer must give the same size, so a call normally looks at the
// headers first. That waits on the host, which a low-latency call on a GPU does only the first time for each shape.
func (r *relayBackend) start(c *call, split bool) (received bool, err error) {
	r.stages, r.request, r.boxes, r.aside, r.pairing = nil, nil, Boxes{}, false, pairing{}
	r.heedsMask = c.leavesOutRanks(r.config)
	captured, err := r.begin(c)
	switch {
	case err != nil:
		return false, err
	case captured && c.kind == refusalKind: // no peer waits for a call that is only being captured
		return true, nil
	case c.continues && c.cargo != nil: // its rows have crossed already
		return r.packer.start(c, false)
	}
	commits := captured || r.onGPU && r.proven[c.signature().sizes()]
	stepAside := job(func() error { return r.goAside(c, split) })
	receive := stage{waits: true, try: func() (bool, error) { return r.packer.finish(c) }}

	switch c.kind {
	case dispatchKind, elasticDispatchKind, elasticRepeatKind:
		t := r.parcels(c.signature())
		r.insert(r.borrow(t, 0), job(func() error { return r.packTokens(c, &r.boxes.Outbox) }), stepAside,
			r.open(c, commits, func() []stage {
				return []stage{r.cross(c, t, commits, r.pairing.partners), job(func() error { return r.relayTokens(c, &r.boxes.Inbox) })}
			}), receive)
	case combineKind:
		t := r.parcels(c.signature())
		r.insert(r.borrow(t, 0), r.tiles(c), job(func() error { return r.seatRows(c) }), stepAside,
			r.open(c, commits, func() []stage {
				return []stage{
					job(func() error { return r.packSeats(c, &r.boxes.Outbox) }), r.cross(c, t, commits, r.pairing.partners),
					job(func() error { return r.unpackRows(c, &r.boxes.Inbox) }),
				}
			}), receive)
	case elasticCombineKind:
		t := r.parcels(c.signature())
		r.insert(r.borrow(t, 0), job(func() error { return r.seatShares(c) }), stepAside,
			r.open(c, commits, func() []stage {
				c.packed = r.boxes.Inbox
				return []stage{job(func() error { return r.packShares(c, &r.boxes.Outbox) }), r.cross(c, t, commits, nil)}
			}), receive)
	case barrierKind:
		t := r.parcels(c.signature())
		r.insert(r.borrow(t, 0), r.open(c, commits, func() []stage { return []stage{r.cross(c, t, commits, nil)} }), receive)
	case refusalKind:
		r.insert(r.open(c, false, nil))
	case routeKind:
		r.insert(job(func() error { return r.numberForIslands(c) }), r.open(c, false, nil))
	case scatterKind:
		if !c.continues {
			r.insert(r.open(c, false, func() []stage { return r.scatter(c) }))
		} else if r.heard != nil {
			r.insert(r.scatter(c)...)
		}
	case gatherKind:
		r.insert(r.open(c, false, func() []stage { return r.gather(c) }))
	}
	return false, nil
}

// tiles waits for all of a combine's rows, since they cross in one transfer.
func (r *relayBackend) tiles(c *call) stage {
	if !c.awaitsTiles() {
		return r.sequence()
	}
	since := time.Now()
	return stage{waits: !r.onGPU, try: func() (bool, error) { return r.awaitTiles(c, since) }}
}

// sequence is a stage that stands for several.
func (r *relayBackend) sequence(stages ...stage) stage {
	return job(func() error { r.insert(stages...); return nil })
}

// ask hands a request to the caller. A transfer on the CPU ends before the caller comes back, so it waits.
func (r *relayBackend) ask(request Request, partners []int) stage {
	return stage{waits: !r.onGPU && request.Lend == nil, try: func() (bool, error) {
		if r.asked++; r.pairwise {
			request.Skip = r.skipped(partners)
		}
		request.Number, request.Aside, r.request = r.asked, r.aside, &request
		return true, nil
	}}
}

func (r *relayBackend) borrow(t transfer, keptBytes int) stage {
	sizes := []int{total(t.send), total(t.receive), keptBytes}
	return r.sequence(r.ask(Request{Lend: sizes}, nil), job(func() error {
		for i, box := range []*tensor.View{&r.boxes.Outbox, &r.boxes.Inbox, &r.boxes.Kept} {
			if box.Count() != sizes[i] || box.DType != tensor.Uint8 {
				return fmt.Errorf("the call asked for %s bytes, but was lent other memory", tensor.List(sizes))
			}
		}
		return nil
	}))
}

// open exchanges the headers, and goes on to the call's body unless it looks and finds that the ranks do not agree.
func (r *relayBackend) open(c *call, commits bool, body func() []stage) stage {
	sizes := slices.Repeat([]int{4 * headerWords(len(r.islands.of))}, len(r.islands.of))
	proceed := job(func() error {
		for theirs, ranks := range r.pairing.committed {
			r.meet(c, theirs, ranks)
		}
		// A partner may have masked the rank that differs, and then needs this one's rows.
		if body != nil && (commits || r.heard != nil || r.pairwise && !c.kind.isNormal()) {
			r.insert(body()...)
		}
		return nil
	})
	return r.sequence(
		job(func() error { return r.writeHeaders(c, commits) }),
		stage{waits: !r.onGPU, try: func() (bool, error) { r.watchHeaders(); return true, nil }},
		r.ask(Request{Send: sizes, Receive: sizes, Headers: true}, nil),
		job(func() error { return r.readHeaders(c, commits) }),
		stage{waits: !commits, try: func() (bool, error) {
			if commits {
				return true, nil
			}
			return r.look(c)
		}}, proceed)
}

func (r *relayBackend) look(c *call) (done bool, err error) {
	h, seen, err := r.seeHeaders(c)
	if r.heard = nil; !seen || r.lost() {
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
		if r.heard = &h; c.kind.hasParcels() {
			r.proven[c.signature().sizes()] = true
		}
	} else if theirs, committed := h.committed(); committed && !r.pairwise {
		r.meet(c, theirs, nil)
	}
	return true, nil
}

// meet answers a transfer that other ranks have queued for another call, although none will read it.
func (r *relayBackend) meet(c *call, theirs signature, ranks []int) {
	t := r.parcels(theirs)
	r.insert(r.borrow(t, 0), r.cross(c, t, false, ranks))
}

func (r *relayBackend) cross(c *call, t transfer, committed bool, partners []int) stage {
	stages := []stage{
		job(func() error { return r.watchTransfer(c, true) }), r.ask(Request{Send: t.send, Receive: t.receive}, partners),
		job(func() error { return r.watchTransfer(c, false) }),
	}
	if committed { // so reading the headers has started the watch
		stages = stages[1:]
	}
	return r.sequence(stages...)
}

// parcels is the transfer of a call that has them.
func (r *relayBackend) parcels(announced signature) transfer {
	s := announced.shape(len(r.islands.of))
	outward := func(bytes int) transfer {
		size := func(int) int { return bytes }
		return r.islands.outward(size, size)
	}
	switch kind(announced[kindField]) {
	case dispatchKind:
		l, _ := areas{}.dispatchLayout(s, Format(announced[formatField]))
		return outward(s.parcel(l.rowBytes).bytes)
	case elasticDispatchKind, elasticRepeatKind:
		return outward(s.parcel(slotBytes(2*s.Hidden, int(announced[topKField]>>topKBits), s.TopK)).bytes)
	case elasticCombineKind:
		return outward(s.Capacity * sharingOf(announced[formatField]).parcelSlots(s) * slotBytes(2*s.Hidden, 0, s.TopK)).reversed()
	case barrierKind:
		return outward(tensor.VectorBytes) // nobody reads it, but a call that has committed must transfer something
	}
	t := outward(s.seatBytes())
	t.send[r.islands.rank], t.receive[r.islands.rank] = 0, 0 // its own island's rows are in place
	return t.reversed()
}

// stacks is the twin of Stacks in stacks.cuh.
type stacks struct {
	slots     *tensor.View
	slotBytes int
	starts    []int
}

// stacked sizes a normal-mode transfer from the headers. It returns the way out, the stacks' starts, and the tokens
// that this rank relays.
func (r *relayBackend) stacked(slotBytes int) (t transfer, starts []int, relayed int) {
	t = r.islands.outward(
		func(relay int) int { return int(r.heard.to(relay)[stackWord]) },
		func(guest int) int { return int(r.heard.from(guest)[stackWord]) })
	starts, relayed = r.islands.starts(t.send), total(t.receive)
	for rank := range t.send {
		t.send[rank], t.receive[rank] = t.send[rank]*slotBytes, t.receive[rank]*slotBytes
	}
	return t, starts, relayed
}

// onIsland is the part of a call that streams the relayed tokens through the rings, once prepare has described it.
func (r *relayBackend) onIsland(c *call, relayed int, prepare func(part *call) error) stage {
	return job(func() error {
		part := *c
		part.continues, part.shape.Tokens = true, relayed
		routing := part.routing()
		if c.continues {
			routing.Relayed = r.boxes.Kept
		}
		if relayed > MaxTokens || routing.Relayed.Count() != 4*relayed*len(r.islands.neighbours) {
			return fmt.Errorf("this rank has %d tokens to relay, but may have at most %d, and as many as its handle has", relayed, MaxTokens)
		}
		positions := tensor.View{DType: tensor.Int32}
		routing.Positions = positions.Matrix(routing.Relayed.Data, relayed, len(r.islands.neighbours), len(r.islands.neighbours))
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

func (r *relayBackend) scatter(c *call) []stage {
	slotBytes, routes := c.usedSlotBytes(), c.continues
	if routes {
		slotBytes += tensor.Align(c.shape.Ranks, tensor.VectorBytes)
	}
	t, starts, relayed := r.stacked(slotBytes)
	keptBytes := 0
	if routes {
		keptBytes = 4 * relayed * len(r.islands.neighbours)
	}
	return []stage{
		r.borrow(t, keptBytes), job(func() error { return r.stackTokens(c, stacks{&r.boxes.Outbox, slotBytes, starts}) }),
		r.cross(c, t, false, nil),
		r.onIsland(c, relayed, func(part *call) error {
			if part.packed = r.boxes.Inbox.Matrix(r.boxes.Inbox.Data, relayed, slotBytes, slotBytes); routes {
				return r.numberForNeighbours(part)
			}
			return nil
		}),
	}
}

// gather has each relay sum its island's rows for a token, so that one row comes back from each island.
func (r *relayBackend) gather(c *call) []stage {
	slotBytes := tensor.Align(c.rows.rowBytes+4*c.shape.TopK, tensor.VectorBytes)
	t, starts, relayed := r.stacked(slotBytes)
	return []stage{
		r.borrow(t.reversed(), 0),
		r.onIsland(c, relayed, func(part *call) error {
			g, outbox := &part.gather, &r.boxes.Outbox
			g.Biases = [2]tensor.View{}
			g.Sums.Values = g.Sums.Values.Matrix(outbox.Data, relayed, c.shape.Hidden, slotBytes/2)
			if relayed > 0 && c.shape.TopK > 0 {
				g.Sums.TopKWeights = g.Sums.TopKWeights.Matrix(outbox.At(0, 0, c.rows.rowBytes), relayed, c.shape.TopK, slotBytes/4)
			}
			return nil
		}),
		r.cross(c, t.reversed(), false, nil), job(func() error { return r.sumStacks(c, stacks{&r.boxes.Inbox, slotBytes, starts}) }),
	}
}
