package ep

import (
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func (h *cpuBackend) sendTokens(c *call) {
	h.checkExpertIDs(c.shape, &c.tokens.TopKIdx)
	s, scratch := c.shape, make([]byte, c.layout.rowBytes)
	for token := range s.Tokens {
		h.sendToken(c, h.Rank*s.Capacity+token, rowOf[int64](&c.tokens.TopKIdx, token, s.TopK), c.cast(token, scratch))
	}
}

func (s Shape) isExpertID(expertID int64) bool { return expertID >= -1 && expertID < int64(s.Experts) }

func (h *cpuBackend) checkExpertIDs(s Shape, topKIdx *tensor.View) (valid bool) {
	expertIDs := tensor.Elements[int64](topKIdx)
	bad := slices.IndexFunc(expertIDs, func(expertID int64) bool { return !s.isExpertID(expertID) })
	if bad >= 0 {
		h.record.badExpert.Store(uint64(expertIDs[bad]))
	}
	return bad < 0
}

// sendToken fills in a slot on this island's ranks.
func (h *cpuBackend) sendToken(c *call, slot int, expertIDs []int64, row []byte) {
	s, l := c.shape, c.layout
	for _, rank := range h.islands.localPeers {
		if h.ignores(rank) {
			continue
		}
		wanted := false
		for j, expertID := range expertIDs {
			signal := badExpertSignal
			if s.isExpertID(expertID) {
				signal, wanted = int(expertID+1), wanted || expertID >= 0 && int(expertID)/s.LocalExperts() == rank
			}
			h.post(rank, l.expertsAt, slot*s.TopK+j, signal)
		}
		if wanted {
			copy(h.area(rank, l.rowsAt+slot*l.rowBytes), row)
		}
	}
}

// cast returns a token as it travels. Unless that is as BF16, it is written to scratch.
func (c *call) cast(token int, scratch []byte) []byte {
	if c.elasticDispatch != nil {
		return c.packPayload(token, scratch)
	}
	row := rowOf[byte](&c.tokens.X, token, 2*c.shape.Hidden)
	switch valueBytes, _ := c.format.bytes(c.shape.Hidden); {
	case c.format == BF16:
		return row
	case c.format.isNVFP4():
		cpu.QuantiseNVFP4Row(reinterpret[uint16](row), scratch, scratch[valueBytes:], *(*float32)(c.tokens.GlobalScale.Data), c.format == NVFP4Exponents)
	default:
		cpu.QuantiseRow(reinterpret[uint16](row), scratch, reinterpret[float32](scratch[valueBytes:]), c.format != FP8)
	}
	return scratch
}

// expertsOf reads the experts of a slot's token, with -1 for none.
func (h *cpuBackend) expertsOf(c *call, slot int, experts []int32) {
	sender := slot / c.shape.Capacity
	for j := range experts {
		experts[j] = int32(h.read(sender, c.layout.expertsAt, slot*c.shape.TopK+j) - 1)
		if experts[j] == badExpertSignal-1 {
			h.record.badExpertRank.Store(uint64(sender + 1))
			experts[j] = -1
		}
	}
}

// placeTokens copies the slots to the experts' rows. If the ranks did not agree, it delivers none.
func (h *cpuBackend) placeTokens(c *call, agreed bool) {
	s, d := c.shape, &c.delivery
	counts, runs, routes := tensor.Elements[int32](&d.Counts), tensor.Elements[int64](&d.Runs), routesOf(&d.Routes, s)
	clear(counts)
	copy(tensor.Elements[int32](&d.Routes), slices.Repeat([]int32{-1}, s.RouteWords()))
	*routes.dispatchID = invalidDispatchID
	if agreed {
		*routes.dispatchID = h.dispatchIDToStore(h.number())
	}

	experts := make([]int32, s.TopK)
	for sender := range s.Ranks {
		for local, count := range counts {
			runs[local*s.Ranks+sender] = int64(count) << 32
		}
		for token := 0; agreed && token < h.posted(sender, tokensField); token++ {
			slot := sender*s.Capacity + token
			h.expertsOf(c, slot, experts)
			for j := range experts {
				local := int(experts[j]) - h.Rank*s.LocalExperts()
				if local < 0 || local >= len(counts) || slices.Contains(experts[:j], experts[j]) || h.masks(sender) {
					continue
				}
				row := local*s.ExpertRows() + int(counts[local])
				h.placeRow(c, slot, local, int(counts[local]))
				tensor.Elements[int32](&d.SourceTokens)[row] = int32(token)
				routes.rows[slot*s.TopK+j] = int32(row)
				counts[local]++
				runs[local*s.Ranks+sender]++
			}
			if sender == h.Rank {
				copy(routes.expertIDs[token*s.TopK:], experts)
			}
		}
	}
	cumulative := tensor.Elements[int32](&c.tokens.CumulativeCounts)
	for local := range cumulative {
		cumulative[local] += counts[local]
	}
}

func (h *cpuBackend) placeRow(c *call, slot, expert, row int) {
	s, d := c.shape, &c.delivery
	source := h.delivered(slot/s.Capacity, c.layout.rowsAt+slot*c.layout.rowBytes)
	rowBytes, _ := c.format.bytes(s.Hidden)
	copy(tensor.Elements[byte](&d.Rows)[(expert*s.ExpertRows()+row)*rowBytes:], source[:rowBytes])
	if c.format.isNVFP4() {
		for word := range s.ScaleWords(c.format) {
			copy(s.nvfp4Layout(c.format).ScaleWord(&d.Scales, expert, row, word), source[rowBytes+4*word:])
		}
	}
	if c.format == BF16 || c.format.isNVFP4() {
		return
	}
	scales := reinterpret[uint32](source[rowBytes:])[:tensor.CeilDiv(s.Hidden, scaleBlock)]
	for word := range s.ScaleWords(c.format) {
		bits := scales[word]
		if c.format == FP8PackedExponents {
			bits = 0
			for i, scale := range scales[4*word : min(4*word+4, len(scales))] {
				bits |= scale >> 23 << (8 * i)
			}
		}
		*(*uint32)(d.Scales.At(expert, row, word)) = bits
	}
}
