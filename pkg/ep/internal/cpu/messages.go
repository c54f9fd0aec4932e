package cpu

import (
	"math"
	"slices"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// The twins of the jobs in messages.cuh.

func (h *packer) PackTokens(c *protocol.Call) error {
	messages := staged(c, c.Messages.Rows.SendAt)
	rowsAt, bytes := c.Shape.Message(c.Messages.Tokens[h.Rank], c.Slots.SlotBytes)
	h.keepExpertIDs(c)
	copy(messages, tensor.Elements[byte](&c.In.TopKIdx))
	for token := range c.Shape.Tokens {
		packToken(c, token, slotIn(c, messages[rowsAt:], token))
	}
	for copies := 1; copies < len(h.slotIslands.OwnForwarders); copies++ {
		copy(messages[copies*bytes:], messages[:bytes])
	}
	return nil
}

func (h *packer) SendOwnTokens(c *protocol.Call) error {
	h.sendMessage(c, h.Rank, c.Shape.Tokens, staged(c, c.Messages.Rows.SendAt))
	return nil
}

func (h *packer) ForwardTokens(c *protocol.Call) error {
	at := c.Messages.Rows.ReceiveAt
	for _, source := range h.slotIslands.ForwardedRanks {
		h.sendMessage(c, source, int(h.headers.From(source)[protocol.TokensField]), staged(c, at))
		at += c.Messages.Rows.Receive[source]
	}
	return nil
}

func (h *packer) sendMessage(c *protocol.Call, source, tokens int, message []byte) {
	s, room := c.Shape, c.Messages.Tokens[source]
	rowsAt, _ := s.Message(room, c.Slots.SlotBytes)
	for token := range min(tokens, room) { // a rank that disagrees may have more
		h.sendToken(c, source*s.Capacity+token, reinterpret[int64](message)[token*s.TopK:][:s.TopK], slotIn(c, message[rowsAt:], token))
	}
}

func (h *packer) PackWeights(c *protocol.Call) error {
	t, entries := c.Messages.Weights, c.Shape.Capacity*c.Shape.TopK
	given, weights := tensor.Elements[int64](&c.In.TopKIdx), tensor.Elements[int32](&c.In.TopKWeights)
	for message := range slices.Chunk(reinterpret[int32](staged(c, t.SendAt)[:protocol.Total(t.Send)]), entries) {
		fill(message, protocol.SkippedWeight)
		for i, weight := range weights {
			switch {
			case given[i] == -1:
			case weight == protocol.SkippedWeight:
				message[i] = math.MaxInt32
			default:
				message[i] = weight
			}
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

func (h *packer) PackPartials(c *protocol.Call) error {
	s, kind, m := c.Shape, c.Partials(), h.slotIslands
	messages, weights := staged(c, c.Messages.Rows.SendAt), reinterpret[int32](staged(c, c.Messages.Weights.ReceiveAt))
	forwardedIDs, experts, total := h.arrays(c).ForwardedExpertIDs, make([]int64, s.TopK), make(sum, s.Hidden)
	for forwarded, source := range m.ForwardedRanks {
		for token := 0; token < c.Messages.Tokens[source] && (kind.ByIsland || source != h.Rank); token++ {
			for j, expert := range forwardedIDs[(forwarded*s.Capacity+token)*s.TopK:][:s.TopK] {
				experts[j] = -1
				if slices.Contains(m.Receivers(source), s.RankOf(int64(expert))) {
					experts[j] = int64(expert)
				}
			}
			packPartials(c, h.partialsOf(c, experts, false), h.returnSlots(c, source, token), weights, total, messages)
			messages = messages[kind.MessageSlots(s)*c.Slots.SlotBytes:]
			if kind.Padded {
				weights = weights[s.TopK:]
			}
		}
	}
	return nil
}

// packPartials writes one token's to the start of a message. Only padded rows have weights.
func packPartials(c *protocol.Call, partials []partial, returnSlots []byte, weights []int32, total sum, message []byte) {
	kind := c.Partials()
	clear(total)
	for _, part := range partials {
		switch slot := slotIn(c, returnSlots, part.slot); {
		case kind.ByIsland:
			total.addPartial(c, part, slot, 1, wordsAfterScales(c, message))
		case !kind.Padded:
			copy(slotIn(c, message, part.slot), slot)
		case weights[part.key] != protocol.SkippedWeight:
			total.add(slot, reinterpret[float32](weights)[part.key])
		}
	}
	if (kind.ByIsland || kind.Padded) && partials != nil {
		total.round(message)
	}
}
