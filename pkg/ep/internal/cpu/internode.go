package cpu

import (
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// packer's transfers end before its next job starts, and their deadline is the caller's.
type packer struct {
	*Backend
	headers   protocol.Headers
	forwarded bool // whether the forwarded ranks' signatures have been posted in this call
	watch     protocol.Watch
}

// Packer shares this backend's memory and faults.
func (h *Backend) Packer() protocol.Packer { return &packer{Backend: h} }

func (h *packer) Join(memory *tensor.View, _ cuda.Stream) {
	h.headers = protocol.Headers{Words: tensor.Elements[int32](memory), Ranks: h.Ranks}
}

func (h *packer) Begin(c *protocol.Call) error {
	if !c.Continues {
		h.prepare(c)
		h.forwarded = false
	}
	return nil
}

func (h *packer) SwitchStream(*protocol.Call, bool) error { return nil }
func (h *packer) Watch() *protocol.Watch                  { return &h.watch }

func (h *packer) EndTransfer(rank int, _ cuda.Stream) error {
	h.watch.TransferIDs[rank].Store(0)
	return nil
}

// setTransferID and leaveOut have their twins in headers.cuh.
func (h *packer) setTransferID(transfersNext, uneven bool) {
	transferID := uint64(time.Now().UnixNano())&^protocol.UnevenBit | 1
	if uneven {
		transferID |= protocol.UnevenBit
	}
	if !transfersNext {
		transferID = 0
	}
	for communicator := range h.Communicators() {
		h.watch.TransferIDs[communicator].Store(transferID)
	}
}

func (h *packer) leaveOut(missing func(rank int) bool) {
	for rank := range h.Ranks {
		if missing(rank) && h.heedsMask {
			h.mask.Masked[rank] = 1
		} else if missing(rank) {
			h.giveUpOn(rank, protocol.NoHeader)
		}
	}
}

func (h *packer) WatchTransfer(c *protocol.Call, starts bool) error {
	h.setTransferID(starts, c.Rings.Depth > 0)
	h.leaveOut(h.watch.IsDropped)
	return nil
}

func (h *packer) AwaitHeaders(*protocol.Call) (seen bool, err error) {
	copy(h.watch.Headers[:], h.headers.Words)
	return true, nil
}

func (h *packer) Abort() {
	for rank := range h.Ranks {
		if h.headers.From(rank)[protocol.StampWord] == protocol.Absent {
			h.faults.WaitStatuses[rank].CompareAndSwap(uint64(protocol.KeepWaiting), uint64(protocol.NoHeader))
		}
	}
}

func (h *packer) WriteHeaders(c *protocol.Call) error {
	h.holding = time.Time{}
	h.setTransferID(true, false)
	clear(h.headers.Words)
	for rank := range h.Ranks {
		header := h.headers.To(rank)
		header[copy(header, h.sent[:])] = protocol.Checked
		if h.masks(rank) {
			header[protocol.StampWord] += protocol.Excludes
		}
		if sent := tensor.Elements[int32](&c.Handle.Sent); sent != nil {
			header[protocol.RowsWord], header[protocol.IslandRowsWord] = sent[rank], sent[h.Ranks+h.islands.Of[rank]]
		}
		if c.ExpertCounts.Present() {
			copy(header[protocol.ExpertsWord:], rowOf[int32](&c.ExpertCounts, rank, c.Shape.LocalExperts()))
		}
	}
	return nil
}

func (h *packer) ReadHeaders(c *protocol.Call) error {
	h.setTransferID(false, false)
	h.leaveOut(func(rank int) bool {
		stamp := &h.headers.From(rank)[protocol.StampWord]
		if h.watch.IsDropped(rank) {
			*stamp = protocol.Absent
		}
		return *stamp == protocol.Absent || h.heedsMask && *stamp&protocol.Excludes != 0
	})
	if c.HasFixedSize() || h.broken() {
		return nil // a signature means that the rows are complete, so Finish posts it
	}
	h.postForwardedSignatures()
	h.countCall()
	for rank, rows := 0, int32(0); c.ExpertCounts.Present() && rank < h.Ranks; rank++ {
		rows += h.headers.From(rank)[protocol.RowsWord]
		h.recordRouted(c, rank, rows)
	}
	return nil
}

func (h *packer) postForwardedSignatures() {
	for _, forwardedRank := range h.islands.ForwardedRanks {
		h.postSignature(forwardedRank, protocol.Signature(h.headers.From(forwardedRank)))
	}
	h.forwarded = true
}

func (h *packer) Finish(c *protocol.Call) (received bool, err error) {
	if !h.forwarded {
		h.postForwardedSignatures()
	}
	return h.Backend.Finish(c)
}

func (h *packer) PackTokens(c *protocol.Call) error {
	messages := tensor.Elements[byte](&c.ToSend)
	rowsAt, bytes := c.Shape.Message(c.Slots.SlotBytes)
	h.keepExpertIDs(c)
	copy(messages, tensor.Elements[byte](&c.In.TopKIdx))
	for token := range c.Shape.Tokens {
		packToken(c, token, slotIn(c, messages[rowsAt:], token))
	}
	for island := 1; island < h.islands.Count(); island++ {
		copy(messages[island*bytes:], messages[:bytes])
	}
	return nil
}

func (h *packer) ForwardTokens(c *protocol.Call) error {
	s := c.Shape
	rowsAt, bytes := s.Message(c.Slots.SlotBytes)
	for i, rank := range h.islands.ForwardedRanks {
		message := rowOf[byte](&c.Received, i, bytes)
		for token := range min(int(h.headers.From(rank)[protocol.TokensField]), s.Capacity) { // a rank that disagrees may have more
			h.sendToken(c, rank*s.Capacity+token, reinterpret[int64](message)[token*s.TopK:][:s.TopK], slotIn(c, message[rowsAt:], token))
		}
	}
	return nil
}

func (h *packer) StagePartials(c *protocol.Call) (done bool, err error) {
	if !h.pollTiles(c) {
		return false, nil
	}
	h.sendPartials(c)
	return true, nil
}

// PackPartials is the twin of pack_partials in messages.cuh.
func (h *packer) PackPartials(c *protocol.Call) error {
	s, kind, messages := c.Shape, c.Partials(), tensor.Elements[byte](&c.ToSend)
	forwardedIDs, experts, total := h.arrays(c).ForwardedExpertIDs, make([]int64, s.TopK), make(sum, s.Hidden)
	for forwarded, source := range h.islands.ForwardedRanks {
		for token := 0; token < s.Capacity && (kind.ByIsland || source != h.Rank); token++ {
			for j, expert := range forwardedIDs[(forwarded*s.Capacity+token)*s.TopK:][:s.TopK] {
				experts[j] = -1
				if rank := s.RankOf(int64(expert)); rank >= 0 && h.islands.IsLocalPeer(rank) {
					experts[j] = int64(expert)
				}
			}
			first, partials := (h.islands.ReturnRegions[source]*s.Capacity+token)*kind.ReturnSlots(s), h.partialsOf(c, experts, false)
			clear(total)
			for _, part := range partials {
				slot := slotIn(c, h.area(h.Rank, c.Slots.RowsAt), first+part.slot)
				if kind.ByIsland {
					total.addPartial(c, part, slot, 1, wordsAfterScales(c, messages))
				} else {
					copy(slotIn(c, messages, part.slot), slot)
				}
			}
			if kind.ByIsland && partials != nil {
				total.round(messages)
			}
			messages = messages[kind.MessageSlots(s)*c.Slots.SlotBytes:]
		}
	}
	return nil
}

func (h *packer) NumberForIslands(c *protocol.Call) error {
	islands := h.islands.Count()
	sent, reached := tensor.Elements[int32](&c.Handle.Sent), make([]bool, c.Shape.Tokens*islands)
	clear(sent)
	for i, goes := range tensor.Elements[bool](&c.InRank) {
		if goes {
			sent[i%h.Ranks]++
			reached[i/h.Ranks*islands+h.islands.Of[i%h.Ranks]] = true
		}
	}
	numberTokens(&c.Handle.Positions, sent[h.Ranks:], func(token, island int) bool { return reached[token*islands+island] })
	return nil
}

func (h *packer) NumberForLocalPeers(c *protocol.Call) error {
	numberTokens(&c.Handle.Positions, make([]int32, len(h.islands.LocalPeers)), func(token, localPeer int) bool {
		return rowOf[bool](&c.Received, token, c.CompactedSlotBytes())[int(c.Rings.UsedBytes)+h.islands.LocalPeers[localPeer]]
	})
	return nil
}

func compactedSlots(c *protocol.Call, staging *tensor.View) slots {
	return func(island, position int) []byte {
		return rowOf[byte](staging, c.IslandStarts[island]+position, c.CompactedSlotBytes())
	}
}

func (h *packer) CompactTokens(c *protocol.Call) error {
	packed := make([]byte, c.CompactedSlotBytes())
	for token := range c.Shape.Tokens {
		packRingSlot(c, token, packed)
		if c.InRank.Present() {
			copy(packed[int(c.Rings.UsedBytes):], rowOf[byte](&c.InRank, token, h.Ranks))
		}
		fillSlots(packed, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(c, &c.ToSend))
	}
	return nil
}

func (h *packer) SumCompacted(c *protocol.Call) error {
	total := make(sum, c.Shape.Hidden)
	for token := range c.Shape.Tokens {
		total.sumSlots(c, token, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(c, &c.Received))
	}
	return nil
}
