package cpu

import (
	"slices"
	"sync/atomic"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// cpuPacker's transfers end before its next job starts, and their deadline is the caller's.
type packer struct {
	*Backend
	headers     protocol.Headers
	forwarded   bool // whether the forwarded ranks' signatures have been posted in this call
	dropped     [protocol.MaxRanks]atomic.Bool
	transferIDs [protocol.MaxRanks]atomic.Uint64
}

// Packer shares this backend's memory and faults.
func (h *Backend) Packer() (protocol.Packer, error) { return &packer{Backend: h}, nil }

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
func (h *packer) Drop(rank int)                           { h.dropped[rank].Store(true) }
func (h *packer) IsDropped(rank int) bool                 { return h.dropped[rank].Load() }

func (h *packer) TransferID(communicator int) uint64 { return h.transferIDs[communicator].Load() }
func (h *packer) Mismatched() *protocol.Headers      { return nil } // the CPU is never optimistic

func (h *packer) EndTransfer(rank int, _ cuda.Stream) error {
	h.transferIDs[rank].Store(0)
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
		h.transferIDs[communicator].Store(transferID)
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
	h.leaveOut(h.IsDropped)
	return nil
}

func (h *packer) SeeHeaders(*protocol.Call) (protocol.Headers, bool, error) {
	return protocol.Headers{Words: slices.Clone(h.headers.Words), Ranks: h.Ranks}, true, nil
}

func (h *packer) Abort() {
	for rank := range h.Ranks {
		if h.headers.From(rank)[protocol.StampWord] == protocol.Absent {
			h.faults.WaitStatuses[rank].CompareAndSwap(uint64(protocol.KeepWaiting), uint64(protocol.NoHeader))
		}
	}
}

func (h *packer) WriteHeaders(c *protocol.Call, _ bool) error {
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

func (h *packer) ReadHeaders(c *protocol.Call, _ bool) error {
	h.setTransferID(false, false)
	h.leaveOut(func(rank int) bool {
		stamp := &h.headers.From(rank)[protocol.StampWord]
		if h.IsDropped(rank) {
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

func (h *packer) PackTokens(c *protocol.Call, sendBuffer *tensor.View) error {
	messages := tensor.Elements[byte](sendBuffer)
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

func (h *packer) ForwardTokens(c *protocol.Call, receiveBuffer *tensor.View) error {
	s := c.Shape
	rowsAt, bytes := s.Message(c.Slots.SlotBytes)
	for i, rank := range h.islands.ForwardedRanks {
		message := rowOf[byte](receiveBuffer, i, bytes)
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
func (h *packer) PackPartials(c *protocol.Call, sendBuffer *tensor.View) error {
	s, kind, messages := c.Shape, c.Partials(), tensor.Elements[byte](sendBuffer)
	forwardedIDs, experts, total := c.Arrays(h.islands).ForwardedExpertIDs, make([]int64, s.TopK), make(sum, s.Hidden)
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
		return *(*bool)(c.Staged.At(0, token, int(c.Rings.UsedBytes)+h.islands.LocalPeers[localPeer]))
	})
	return nil
}

func compactedSlots(s protocol.Compacted) slots {
	return func(island, position int) []byte { return rowOf[byte](s.Slots, s.Starts[island]+position, s.SlotBytes) }
}

func (h *packer) CompactTokens(c *protocol.Call, s protocol.Compacted) error {
	packed := make([]byte, s.SlotBytes)
	for token := range c.Shape.Tokens {
		packRingSlot(c, token, packed)
		if c.InRank.Present() {
			copy(packed[int(c.Rings.UsedBytes):], rowOf[byte](&c.InRank, token, h.Ranks))
		}
		fillSlots(packed, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(s))
	}
	return nil
}

func (h *packer) SumCompacted(c *protocol.Call, s protocol.Compacted) error {
	total := make(sum, c.Shape.Hidden)
	for token := range c.Shape.Tokens {
		total.sumSlots(c, token, rowOf[int32](&c.Handle.Positions, token, h.islands.Count()), compactedSlots(s))
	}
	return nil
}
