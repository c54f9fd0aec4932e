package ep

import (
	"slices"

	"moego/pkg/tensor"
)

func (h *cpuBackend) prepareElastic() error { return nil }

// packPayload writes a token's slot as payload.cuh describes it.
func (c *call) packPayload(token int, slot []byte) []byte {
	t := &c.elasticDispatch.Tokens
	copy(c.rows.pack(t, c.elasticDispatch.CastFP8, token, slot), optionalRow[int32](&t.TopKWeights, token, c.shape.TopK))
	return slot
}

func optionalRow[T any](v *tensor.View, row, length int) []T {
	if !v.Present() {
		return nil
	}
	return rowOf[T](v, row, length)
}

// arrival is a token that has come to this rank.
type arrival struct {
	slot   int
	locals []int32 // each top-k slot's expert among this rank's, or -1
}

// arrivals also fills in forwardedExpertIDs, unless that is empty.
func (h *cpuBackend) arrivals(c *call, forwardedExpertIDs []int32) (found []arrival, counts []int32) {
	s, experts := c.shape, make([]int32, c.shape.TopK)
	counts = make([]int32, s.LocalExperts())
	for sender := range s.Ranks {
		isForwardedRank := len(forwardedExpertIDs) > 0 && h.islands.writer(sender) == h.Rank
		for token := range h.posted(sender, tokensField) {
			h.expertsOf(c, sender*s.Capacity+token, experts)
			if isForwardedRank {
				copy(forwardedExpertIDs[(h.islands.returnRegions[sender]*s.Capacity+token)*s.TopK:], experts)
			}
			for j, expert := range experts {
				experts[j] = expert - int32(h.Rank*len(counts))
				if experts[j] >= 0 && int(experts[j]) < len(counts) {
					counts[experts[j]]++
				} else {
					experts[j] = -1
				}
			}
			if slices.Max(experts) >= 0 {
				found = append(found, arrival{sender*s.Capacity + token, slices.Clone(experts)})
			}
		}
	}
	return found, counts
}

// firstRows has each expert's, and then the end of the last one's padding.
func firstRows(counts []int32, alignment int) []int {
	starts := make([]int, len(counts)+1)
	for expert, count := range counts {
		starts[expert+1] = starts[expert] + tensor.Align(int(count), alignment)
	}
	return starts
}

// receiveElastic is the second half of elastic_dispatch in kernels/elastic.
func (h *cpuBackend) receiveElastic(c *call, agreed bool) {
	d, s := c.elasticDispatch, c.shape
	var forwardedExpertIDs []int32
	if !d.Repeats {
		copy(tensor.Elements[int64](&d.Handle.ExpertIDs), tensor.Elements[int64](&d.Tokens.TopKIdx))
		forwardedExpertIDs = tensor.Elements[int32](&d.Handle.Record)[h.islands.recordOf(s).forwardedExpertIDsAt:]
		fill(forwardedExpertIDs, -1)
	}
	delivers := h.isUsable(agreed)
	found, counts := []arrival(nil), make([]int32, s.LocalExperts())
	if delivers {
		found, counts = h.arrivals(c, forwardedExpertIDs)
	}
	rows := len(found)
	if d.Expands {
		rows = firstRows(counts, d.Alignment)[len(counts)]
	}
	if room := d.Received.Values.Size(-2); !c.reportsCounts && (rows > room || len(found) > d.Handle.Sources.Size(-2)) {
		h.record.elasticOverflow.Store(uint64(rows)<<32 | uint64(room))
		delivers, found = false, nil
		clear(counts)
	}
	if !c.continues {
		h.describe(c, found, counts, delivers)
	}
	if !c.reportsCounts {
		h.placePayload(c, found, counts, delivers)
	}
}

func fill[T any](values []T, value T) {
	for i := range values {
		values[i] = value
	}
}

func (h *cpuBackend) describe(c *call, found []arrival, counts []int32, delivers bool) {
	d, at := c.elasticDispatch, h.islands.recordOf(c.shape)
	h.routed = slices.Concat([]int32{int32(len(found))}, counts)
	cumulative := tensor.Elements[int32](&d.CumulativeCounts)
	for expert := range cumulative {
		cumulative[expert] += counts[expert]
	}
	if d.Repeats {
		return
	}
	record, starts := tensor.Elements[int32](&d.Handle.Record), firstRows(counts, d.Alignment)
	clear(record[:at.forwardedExpertIDsAt])
	copy(record[at.countsAt:], counts)
	for expert, count := range counts {
		record[expert] = int32(starts[expert+1])
		if d.Expands {
			record[expert] = int32(starts[expert]) + count
		}
	}
	groupOf, groups := h.islands.groups(d.Hybrid)
	ends := record[at.sourceEndsAt:][:groups]
	for _, token := range found {
		ends[groupOf[token.slot/c.shape.Capacity]]++
	}
	for group := 1; group < groups; group++ {
		ends[group] += ends[group-1]
	}
	record[at.arrivalsAt], record[at.dispatchIDAt] = int32(len(found)), invalidDispatchID
	if delivers {
		record[at.dispatchIDAt] = h.dispatchIDToStore(h.number() + uint64(c.rows.nonce))
	}
}

func (h *cpuBackend) placePayload(c *call, found []arrival, counts []int32, delivers bool) {
	d, out, topK := c.elasticDispatch, &c.elasticDispatch.Received, c.shape.TopK
	next := firstRows(counts, d.Alignment)
	if !d.Repeats {
		fill(tensor.Elements[int32](&d.Handle.Sources), -1)
	}
	if !d.Expands {
		fill(tensor.Elements[int64](&out.TopKIdx), -1)
		clear(tensor.Elements[int32](&out.TopKWeights))
	}
	rows := make([]int32, topK)
	for arrivalIndex, token := range found {
		sender := token.slot / c.shape.Capacity
		slot := h.delivered(sender, c.layout.rowsAt+token.slot*c.layout.rowBytes)
		weights := reinterpret[int32](slot[c.rows.rowBytes:])[c.rows.scaleWords:]
		for j, local := range token.locals {
			rows[j] = -1
			if local >= 0 {
				rows[j] = int32(next[local])
				next[local]++
			}
			if !d.Expands {
				rowOf[int64](&out.TopKIdx, arrivalIndex, topK)[j] = int64(local)
			} else if local >= 0 {
				c.placeRow(slot, int(rows[j]), weights[j:j+1])
			}
		}
		if !d.Expands {
			c.placeRow(slot, arrivalIndex, weights[:topK])
		}
		if !d.Repeats {
			copy(rowOf[int32](&d.Handle.Sources, arrivalIndex, sourceColumns+topK), slices.Concat([]int32{int32(token.slot), int32(sender)}, rows))
		}
	}

	filler, weights := make([]byte, c.layout.rowBytes), make([]int32, 1)
	for _, end := range next[:len(counts)] {
		for row := end; d.Expands && d.ZeroesGaps && row%d.Alignment != 0; row++ {
			c.placeRow(filler, row, weights)
		}
	}
	if d.Repeats && !delivers { // its handle still counts the rows
		fillWithNaN(filler)
		for row := range out.Values.Size(-2) {
			c.placeRow(filler, row, nil)
		}
	}
}

func (c *call) placeRow(slot []byte, row int, weights []int32) {
	out := &c.elasticDispatch.Received
	copy(rowOf[byte](&out.Values, row, c.rows.rowBytes), slot)
	for word, scale := range reinterpret[int32](slot[c.rows.rowBytes:])[:c.rows.scaleWords] {
		*(*int32)(out.Scales.At(0, row, word)) = scale
	}
	copy(optionalRow[int32](&out.TopKWeights, row, len(weights)), weights)
}

// reportBarrier finds the largest number that a rank has posted.
func (h *cpuBackend) reportBarrier(agreed bool) {
	h.routed = []int32{0}
	for rank := 0; agreed && rank < h.Ranks; rank++ {
		h.routed[0] = max(h.routed[0], int32(h.posted(rank, tokensField)))
	}
}
