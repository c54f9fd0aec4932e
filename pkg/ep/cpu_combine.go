package ep

import (
	"slices"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func (h *cpuBackend) sendResults(c *call) {
	s, l := c.shape, c.layout
	x := tensor.Elements[byte](&c.results.X)
	for route, row := range routesOf(&c.results.Routes, s).rows {
		if row < 0 || h.ignores(route/s.TopK/s.Capacity) {
			continue
		}
		token, expert := route/s.TopK, h.Rank*s.LocalExperts()+int(row)/s.ExpertRows()
		source := token / s.Capacity
		slot := s.returnSlot(token%s.Capacity+h.islands.returnRegions[source]*s.Capacity, route%s.TopK, expert)
		copy(h.area(h.islands.localPeers[h.islands.forwarders[source]], l.rowsAt+slot*l.rowBytes), x[int(row)*l.rowBytes:][:l.rowBytes])
	}
}

// isUsable says whether a call that the ranks may have agreed on can go ahead with its handle.
func (h *cpuBackend) isUsable(agreed bool) bool {
	if h.sent[dispatchIDField] == invalidDispatchID {
		h.record.invalidHandle.Store(1)
		return false
	}
	return agreed
}

// sumResults writes NaN for a token that has lost a row, so that it cannot be taken for a result.
func (h *cpuBackend) sumResults(c *call, agreed bool) {
	const nan = 0x7FFF
	s, r := c.shape, &c.results
	agreed = h.isUsable(agreed)
	rows := reinterpret[uint16](h.delivered(0, c.layout.rowsAt))
	expertIDs, weights := tensor.Elements[int64](&r.TopKIdx), tensor.Elements[float32](&r.TopKWeights)
	offsets, factors := make([]int64, 0, s.TopK), make([]float32, 0, s.TopK)
	for token := range s.Tokens {
		dispatched, lost := routesOf(&r.Routes, s).expertIDs[token*s.TopK:][:s.TopK], !agreed
		offsets, factors = offsets[:0], factors[:0]
		for j, expert := range dispatched {
			switch expertID := expertIDs[token*s.TopK+j]; {
			case expertID == -1 || lost:
			case !s.isExpertID(expertID):
				h.record.badExpert.Store(uint64(expertID))
				lost = true
			case expertID != int64(expert):
				h.record.reroutedToken.Store(uint64(token + 1))
				lost = true
			case !h.masks(int(expert) / s.LocalExperts()):
				slot := s.returnSlot(token, slices.Index(dispatched, expert), int(expert))
				offsets = append(offsets, int64(int(expert)/s.LocalExperts()*h.areas.senderRegionBytes/2+slot*s.Hidden))
				factors = append(factors, weights[token*s.TopK+j])
			}
		}
		out := tensor.Elements[uint16](&r.Out)[token*s.Hidden:][:s.Hidden]
		if lost {
			copy(out, slices.Repeat([]uint16{nan}, s.Hidden))
		} else {
			cpu.SumRows(rows, offsets, factors, out)
		}
	}
}
