package ep

import (
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func (h *cpuBackend) sendTokens(c *call) {
	s, l := c.shape, c.layout
	x, choices := tensor.Elements[byte](&c.tokens.X), tensor.Elements[int64](&c.tokens.TopKIdx)
	quantised, wanted := make([]byte, l.rowBytes), make([]bool, s.Ranks)
	for token := range s.Tokens {
		slot := h.Rank*s.Capacity + token
		clear(wanted)
		for j, choice := range choices[token*s.TopK:][:s.TopK] {
			signal := int(choice + 1)
			if choice < -1 || choice >= int64(s.Experts) {
				h.record.badExpert.Store(uint64(choice))
				signal = badExpertSignal
			} else if choice >= 0 {
				wanted[int(choice)/s.LocalExperts()] = true
			}
			for rank := range s.Ranks {
				h.post(rank, l.expertsAt, slot*s.TopK+j, signal)
			}
		}
		row := x[token*2*s.Hidden:][:2*s.Hidden]
		if c.format != BF16 {
			c.quantise(reinterpret[uint16](row), quantised)
			row = quantised
		}
		for rank := range s.Ranks {
			if wanted[rank] {
				copy(h.area(rank, l.rowsAt+slot*l.rowBytes), row)
			}
		}
	}
}

func (c *call) quantise(row []uint16, slot []byte) {
	valueBytes, _ := c.format.bytes(c.shape.Hidden)
	if c.format.isNVFP4() {
		cpu.QuantiseNVFP4Row(row, slot, slot[valueBytes:], *(*float32)(c.tokens.GlobalScale.Data), c.format == NVFP4Exponents)
	} else {
		cpu.QuantiseRow(row, slot, reinterpret[float32](slot[valueBytes:]), c.format != FP8)
	}
}

// placeTokens copies the slots to the experts' rows. If the ranks did not agree, it delivers none.
func (h *cpuBackend) placeTokens(c *call, agreed bool) {
	s, d := c.shape, &c.delivery
	counts, runs, routes := tensor.Elements[int32](&d.Counts), tensor.Elements[int64](&d.Runs), routesOf(&d.Routes, s)
	clear(counts)
	copy(tensor.Elements[int32](&d.Routes), slices.Repeat([]int32{-1}, s.RouteWords()))
	*routes.origin = int32(uint16(h.number()))

	experts := make([]int32, s.TopK)
	for sender := range s.Ranks {
		for local, count := range counts {
			runs[local*s.Ranks+sender] = int64(count) << 32
		}
		for token := 0; agreed && token < h.announced(sender, tokensField); token++ {
			slot := sender*s.Capacity + token
			for j := range experts {
				experts[j] = int32(h.read(c.layout.expertsAt, slot*s.TopK+j) - 1)
				if experts[j] == badExpertSignal-1 {
					h.record.badExpertRank.Store(uint64(sender + 1))
					experts[j] = -1
				}
				local := int(experts[j]) - h.Rank*s.LocalExperts()
				if local < 0 || local >= len(counts) || slices.Contains(experts[:j], experts[j]) {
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
				copy(routes.choices[token*s.TopK:], experts)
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
	source := h.area(h.Rank, c.layout.rowsAt+slot*c.layout.rowBytes)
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
	scales := reinterpret[uint32](source[rowBytes:])[:s.Hidden/scaleBlock]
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
