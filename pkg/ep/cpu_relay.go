package ep

import (
	"slices"
	"sync/atomic"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// cpuPacker's transfers end before its next job starts, and their deadline is the caller's.
type cpuPacker struct {
	*cpuBackend
	headers headers
	relayed bool // the guests' announcements, in the current call
	dropped [MaxRanks]atomic.Bool
	pulses  [MaxRanks]atomic.Uint64
}

func (h *cpuBackend) withPacking() (packer, error) { return &cpuPacker{cpuBackend: h}, nil }

func (h *cpuPacker) join(memory *tensor.View, _ cuda.Stream) {
	h.headers = headers{tensor.Elements[int32](memory), h.Ranks}
}

func (h *cpuPacker) begin(*call) (captured bool, err error) { return false, nil }
func (h *cpuPacker) moveAside(*call, bool) error            { return nil }
func (h *cpuPacker) drop(rank int)                          { h.dropped[rank].Store(true) }
func (h *cpuPacker) isDropped(rank int) bool                { return h.dropped[rank].Load() }

func (h *cpuPacker) watchHeaders()         { h.setPulse(true, false) }
func (h *cpuPacker) pulse(line int) uint64 { return h.pulses[line].Load() }
func (h *cpuPacker) torn() *headers        { return nil } // it never commits

func (h *cpuPacker) endTransfer(rank int, _ cuda.Stream) error {
	h.pulses[rank].Store(0)
	return nil
}

// setPulse and leaveOut have their twins in headers.cuh.
func (h *cpuPacker) setPulse(transfersNext, uneven bool) {
	pulse := uint64(time.Now().UnixNano())&^unevenBit | 1
	if uneven {
		pulse |= unevenBit
	}
	if !transfersNext {
		pulse = 0
	}
	for line := range h.lines() {
		h.pulses[line].Store(pulse)
	}
}

func (h *cpuPacker) leaveOut(missing func(rank int) bool) {
	for rank := range h.Ranks {
		if missing(rank) && h.heedsMask {
			h.mask.masked[rank] = 1
		} else if missing(rank) {
			h.giveUpOn(rank, unheard)
		}
	}
}

func (h *cpuPacker) watchTransfer(c *call, starts bool) error {
	h.setPulse(starts, c.kind.isNormal())
	h.leaveOut(h.isDropped)
	return nil
}

func (h *cpuPacker) seeHeaders(*call) (headers, bool, error) {
	return headers{slices.Clone(h.headers.words), h.Ranks}, true, nil
}

func (h *cpuPacker) sever() {
	for rank := range h.Ranks {
		if h.headers.from(rank)[stampWord] == absent {
			h.record.verdicts[rank].CompareAndSwap(uint64(patience), uint64(unheard))
		}
	}
}

func (h *cpuPacker) writeHeaders(c *call, _ bool) error {
	h.prepare(c)
	h.relayed = false
	clear(h.headers.words)
	for rank := range h.Ranks {
		header := h.headers.to(rank)
		header[copy(header, h.sent[:])] = looks
		if h.masks(rank) {
			header[stampWord] += excludes
		}
		if c.kind.isNormal() {
			sent := tensor.Elements[int32](&c.routing().Sent)
			header[rowsWord], header[stackWord] = sent[rank], sent[h.Ranks+h.islands.of[rank]]
		}
		if c.kind == routeKind {
			copy(header[expertsWord:], rowOf[int32](&c.scatter.ExpertCounts, rank, c.shape.LocalExperts()))
		}
	}
	return nil
}

func (h *cpuPacker) readHeaders(c *call, _ bool) error {
	h.setPulse(false, false)
	h.leaveOut(func(rank int) bool {
		stamp := &h.headers.from(rank)[stampWord]
		if h.isDropped(rank) {
			*stamp = absent
		}
		return *stamp == absent || h.heedsMask && *stamp&excludes != 0
	})
	if c.kind.hasParcels() || h.broken() {
		return nil // an announcement stands for the rows too, so it waits for finish
	}
	h.announceGuests()
	h.streamNumber = h.number()
	h.countCall()
	for rank, rows := 0, int32(0); c.kind == routeKind && rank < h.Ranks; rank++ {
		rows += h.headers.from(rank)[rowsWord]
		h.recordRouted(c, rank, rows)
	}
	return nil
}

func (h *cpuPacker) announceGuests() {
	for _, guest := range h.islands.guests {
		h.announce(guest, signature(h.headers.from(guest)))
	}
	h.relayed = true
}

func (h *cpuPacker) finish(c *call) (received bool, err error) {
	if !h.relayed {
		h.announceGuests()
	}
	return h.cpuBackend.finish(c)
}

func (h *cpuPacker) packTokens(c *call, outbox *tensor.View) error {
	parcels, parcel := tensor.Elements[byte](outbox), c.parcel()
	h.checkChoices(c.shape, &c.tokens.TopKIdx)
	copy(parcels, tensor.Elements[byte](&c.tokens.TopKIdx))
	for token := range c.shape.Tokens {
		slot := parcels[parcel.rowsAt+token*c.layout.rowBytes:][:c.layout.rowBytes]
		copy(slot, c.cast(token, slot))
	}
	for island := 1; island < h.islands.count(); island++ {
		copy(parcels[island*parcel.bytes:], parcels[:parcel.bytes])
	}
	return nil
}

func (h *cpuPacker) relayTokens(c *call, inbox *tensor.View) error {
	layout := c.parcel()
	for i, guest := range h.islands.guests {
		parcel := rowOf[byte](inbox, i, layout.bytes)
		for token := range min(int(h.headers.from(guest)[tokensField]), c.shape.Capacity) { // a guest that differs may have more
			choices := reinterpret[int64](parcel)[token*c.shape.TopK:][:c.shape.TopK]
			h.sendToken(c, guest*c.shape.Capacity+token, choices, parcel[layout.rowsAt+token*c.layout.rowBytes:][:c.layout.rowBytes])
		}
	}
	return nil
}

func (h *cpuPacker) seatRows(c *call) error {
	h.sendResults(c)
	return nil
}

func (h *cpuPacker) packSeats(c *call, outbox *tensor.View) error {
	copy(tensor.Elements[byte](outbox), h.area(h.Rank, c.layout.rowsAt+c.shape.seatBytes()))
	return nil
}

func (h *cpuPacker) unpackRows(c *call, inbox *tensor.View) error {
	s, rowBytes, order := c.shape, c.layout.rowBytes, h.islands.returningParcels()
	for route, expert := range routesOf(&c.results.Routes, s).choices[:s.Tokens*s.TopK] {
		if expert < 0 {
			continue
		}
		if parcel := order[h.islands.of[int(expert)/s.LocalExperts()]]; parcel >= 0 {
			offset := s.returnSlot(route/s.TopK, route%s.TopK, int(expert)) * rowBytes
			copy(h.area(h.Rank, c.layout.rowsAt+offset), rowOf[byte](inbox, parcel, s.seatBytes())[offset:][:rowBytes])
		}
	}
	return nil
}

func (h *cpuPacker) numberForIslands(c *call) error {
	s, islands := &c.scatter, h.islands.count()
	sent, reached := tensor.Elements[int32](&s.Sent), make([]bool, c.shape.Tokens*islands)
	clear(sent)
	for i, goes := range tensor.Elements[bool](&s.InRank) {
		if goes {
			sent[i%h.Ranks]++
			reached[i/h.Ranks*islands+h.islands.of[i%h.Ranks]] = true
		}
	}
	numberTokens(&s.Routing.Positions, sent[h.Ranks:], func(token, island int) bool { return reached[token*islands+island] })
	return nil
}

func (h *cpuPacker) numberForNeighbours(c *call) error {
	numberTokens(&c.scatter.Routing.Positions, make([]int32, len(h.islands.neighbours)), func(token, neighbour int) bool {
		return *(*bool)(c.packed.At(0, token, c.usedSlotBytes()+h.islands.neighbours[neighbour]))
	})
	return nil
}

func (s stacks) slot(island, position int) []byte {
	return rowOf[byte](s.slots, s.starts[island]+position, s.slotBytes)
}

func (h *cpuPacker) stackTokens(c *call, s stacks) error {
	packed := make([]byte, s.slotBytes)
	for token := range c.shape.Tokens {
		h.packToken(c, token, packed)
		if c.scatter.InRank.Present() {
			copy(packed[c.usedSlotBytes():], rowOf[byte](&c.scatter.InRank, token, h.Ranks))
		}
		fillSlots(packed, rowOf[int32](&c.scatter.Routing.Positions, token, h.islands.count()), s.slot)
	}
	return nil
}

func (h *cpuPacker) sumStacks(c *call, s stacks) error {
	sums := make([]float32, c.shape.Hidden)
	for token := range c.shape.Tokens {
		c.sumSlots(token, rowOf[int32](&c.gather.Routing.Positions, token, h.islands.count()), s.slot, sums)
	}
	return nil
}
