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
	headers     headers
	forwarded   bool // whether the forwarded ranks' signatures have been posted in this call
	dropped     [MaxRanks]atomic.Bool
	transferIDs [MaxRanks]atomic.Uint64
}

func (h *cpuBackend) withPacking() (packer, error) { return &cpuPacker{cpuBackend: h}, nil }

func (h *cpuPacker) join(memory *tensor.View, _ cuda.Stream) {
	h.headers = headers{tensor.Elements[int32](memory), h.Ranks}
}

func (h *cpuPacker) begin(*call) (captured bool, err error) { return false, nil }
func (h *cpuPacker) switchStream(*call, bool) error         { return nil }
func (h *cpuPacker) drop(rank int)                          { h.dropped[rank].Store(true) }
func (h *cpuPacker) isDropped(rank int) bool                { return h.dropped[rank].Load() }

func (h *cpuPacker) watchHeaders()                      { h.setTransferID(true, false) }
func (h *cpuPacker) transferID(communicator int) uint64 { return h.transferIDs[communicator].Load() }
func (h *cpuPacker) mismatched() *headers               { return nil } // the CPU is never optimistic

func (h *cpuPacker) endTransfer(rank int, _ cuda.Stream) error {
	h.transferIDs[rank].Store(0)
	return nil
}

// setTransferID and leaveOut have their twins in headers.cuh.
func (h *cpuPacker) setTransferID(transfersNext, uneven bool) {
	transferID := uint64(time.Now().UnixNano())&^unevenBit | 1
	if uneven {
		transferID |= unevenBit
	}
	if !transfersNext {
		transferID = 0
	}
	for communicator := range h.communicators() {
		h.transferIDs[communicator].Store(transferID)
	}
}

func (h *cpuPacker) leaveOut(missing func(rank int) bool) {
	for rank := range h.Ranks {
		if missing(rank) && h.heedsMask {
			h.mask.masked[rank] = 1
		} else if missing(rank) {
			h.giveUpOn(rank, noHeader)
		}
	}
}

func (h *cpuPacker) watchTransfer(c *call, starts bool) error {
	h.setTransferID(starts, c.kind.isNormal())
	h.leaveOut(h.isDropped)
	return nil
}

func (h *cpuPacker) seeHeaders(*call) (headers, bool, error) {
	return headers{slices.Clone(h.headers.words), h.Ranks}, true, nil
}

func (h *cpuPacker) abort() {
	for rank := range h.Ranks {
		if h.headers.from(rank)[stampWord] == absent {
			h.record.waitStatuses[rank].CompareAndSwap(uint64(keepWaiting), uint64(noHeader))
		}
	}
}

func (h *cpuPacker) writeHeaders(c *call, _ bool) error {
	h.prepare(c)
	h.forwarded = false
	clear(h.headers.words)
	for rank := range h.Ranks {
		header := h.headers.to(rank)
		header[copy(header, h.sent[:])] = checked
		if h.masks(rank) {
			header[stampWord] += excludes
		}
		if c.kind.isNormal() {
			sent := tensor.Elements[int32](&c.routing().Sent)
			header[rowsWord], header[islandRowsWord] = sent[rank], sent[h.Ranks+h.islands.of[rank]]
		}
		if c.kind == routeKind {
			copy(header[expertsWord:], rowOf[int32](&c.normalDispatch.ExpertCounts, rank, c.shape.LocalExperts()))
		}
	}
	return nil
}

func (h *cpuPacker) readHeaders(c *call, _ bool) error {
	h.setTransferID(false, false)
	h.leaveOut(func(rank int) bool {
		stamp := &h.headers.from(rank)[stampWord]
		if h.isDropped(rank) {
			*stamp = absent
		}
		return *stamp == absent || h.heedsMask && *stamp&excludes != 0
	})
	if c.kind.hasFixedSize() || h.broken() {
		return nil // a signature means that the rows are complete, so finish posts it
	}
	h.postForwardedSignatures()
	h.streamNumber = h.number()
	h.countCall()
	for rank, rows := 0, int32(0); c.kind == routeKind && rank < h.Ranks; rank++ {
		rows += h.headers.from(rank)[rowsWord]
		h.recordRouted(c, rank, rows)
	}
	return nil
}

func (h *cpuPacker) postForwardedSignatures() {
	for _, forwardedRank := range h.islands.forwardedRanks {
		h.postSignature(forwardedRank, signature(h.headers.from(forwardedRank)))
	}
	h.forwarded = true
}

func (h *cpuPacker) finish(c *call) (received bool, err error) {
	if !h.forwarded {
		h.postForwardedSignatures()
	}
	return h.cpuBackend.finish(c)
}

func (h *cpuPacker) packTokens(c *call, sendBuffer *tensor.View) error {
	messages, message := tensor.Elements[byte](sendBuffer), c.message()
	h.checkExpertIDs(c.shape, &c.tokens.TopKIdx)
	copy(messages, tensor.Elements[byte](&c.tokens.TopKIdx))
	for token := range c.shape.Tokens {
		slot := messages[message.rowsAt+token*c.layout.rowBytes:][:c.layout.rowBytes]
		copy(slot, c.cast(token, slot))
	}
	for island := 1; island < h.islands.count(); island++ {
		copy(messages[island*message.bytes:], messages[:message.bytes])
	}
	return nil
}

func (h *cpuPacker) forwardTokens(c *call, receiveBuffer *tensor.View) error {
	layout := c.message()
	for i, forwardedRank := range h.islands.forwardedRanks {
		message := rowOf[byte](receiveBuffer, i, layout.bytes)
		for token := range min(int(h.headers.from(forwardedRank)[tokensField]), c.shape.Capacity) { // a rank that disagrees may have more
			expertIDs := reinterpret[int64](message)[token*c.shape.TopK:][:c.shape.TopK]
			h.sendToken(c, forwardedRank*c.shape.Capacity+token, expertIDs, message[layout.rowsAt+token*c.layout.rowBytes:][:c.layout.rowBytes])
		}
	}
	return nil
}

func (h *cpuPacker) stageRows(c *call) error {
	h.sendResults(c)
	return nil
}

func (h *cpuPacker) packReturnRegions(c *call, sendBuffer *tensor.View) error {
	copy(tensor.Elements[byte](sendBuffer), h.area(h.Rank, c.layout.rowsAt+c.shape.returnRegionBytes()))
	return nil
}

func (h *cpuPacker) unpackRows(c *call, receiveBuffer *tensor.View) error {
	s, rowBytes, order := c.shape, c.layout.rowBytes, h.islands.returningMessages()
	for route, expert := range routesOf(&c.results.Routes, s).expertIDs[:s.Tokens*s.TopK] {
		if expert < 0 {
			continue
		}
		if message := order[h.islands.of[int(expert)/s.LocalExperts()]]; message >= 0 {
			offset := s.returnSlot(route/s.TopK, route%s.TopK, int(expert)) * rowBytes
			copy(h.area(h.Rank, c.layout.rowsAt+offset), rowOf[byte](receiveBuffer, message, s.returnRegionBytes())[offset:][:rowBytes])
		}
	}
	return nil
}

func (h *cpuPacker) numberForIslands(c *call) error {
	s, islands := &c.normalDispatch, h.islands.count()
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

func (h *cpuPacker) numberForLocalPeers(c *call) error {
	numberTokens(&c.normalDispatch.Routing.Positions, make([]int32, len(h.islands.localPeers)), func(token, localPeer int) bool {
		return *(*bool)(c.packed.At(0, token, c.usedSlotBytes()+h.islands.localPeers[localPeer]))
	})
	return nil
}

func (s compacted) slot(island, position int) []byte {
	return rowOf[byte](s.slots, s.starts[island]+position, s.slotBytes)
}

func (h *cpuPacker) compactTokens(c *call, s compacted) error {
	packed := make([]byte, s.slotBytes)
	for token := range c.shape.Tokens {
		h.packToken(c, token, packed)
		if c.normalDispatch.InRank.Present() {
			copy(packed[c.usedSlotBytes():], rowOf[byte](&c.normalDispatch.InRank, token, h.Ranks))
		}
		fillSlots(packed, rowOf[int32](&c.normalDispatch.Routing.Positions, token, h.islands.count()), s.slot)
	}
	return nil
}

func (h *cpuPacker) sumCompacted(c *call, s compacted) error {
	sums := make([]float32, c.shape.Hidden)
	for token := range c.shape.Tokens {
		c.sumSlots(token, rowOf[int32](&c.normalCombine.Routing.Positions, token, h.islands.count()), s.slot, sums)
	}
	return nil
}
