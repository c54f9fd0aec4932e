package ep

import (
	"math"

	"moego/pkg/ep/internal/gpu"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// The checks that a dispatch and a combine share. Errors use the names of the Python buffer that makes such calls.

func (b *Buffer) checkExperts(check *tensor.Check, name string, experts int) {
	check.Range(name, experts, 1, MaxExperts)
	if experts%b.Ranks != 0 {
		check.Failf("%s is %d, but must be a multiple of the number of ranks, %d", name, experts, b.Ranks)
	}
}

func checkTopK(check *tensor.Check, topK int) {
	check.Range("top-k, the last size of topk_idx,", topK, 1, protocol.MaxTopK)
}

// checkRowSize is given the size in channels, and in bytes.
func checkRowSize(check *tensor.Check, c *Call, hidden, bytes int) {
	name, size, unit, most := "the size in bytes of a row of x", bytes, tensor.VectorBytes, 2*MaxHidden
	if c.IsPadded() {
		name, size, unit, most = "the hidden size, the last size of x,", hidden, protocol.HiddenUnit, MaxHidden
	} else if c.Flow == Rings {
		most = protocol.MaxRowBytes
	}
	check.Range(name, size, unit, most)
	check.Multiple(name, size, unit)
}

// checkMatrix checks the values of a call whose rows are one matrix.
func checkMatrix(check *tensor.Check, c *Call, dtype tensor.DType) {
	x := &c.In.Values
	check.Kind(x, dtype, 2)
	c.Shape.Hidden = x.Size(-1)
	checkRowSize(check, c, x.Size(-1), x.Size(-1)*dtype.Bytes())
	check.Dense(x, dtype, x.Size(-2), x.Size(-1))
	check.AlignedRows(x)
}

// checkSlotSizes takes the shape of a call through slots from its handle.
func (b *Buffer) checkSlotSizes(check *tensor.Check, c *Call) {
	s, h, capacityName := &c.Shape, &c.Handle, protocol.CapacityName(c.IsPadded())
	s.Capacity, s.Experts, s.Tokens, s.TopK = h.Capacity, h.Experts, h.Tokens, h.TopK
	check.Range(capacityName, s.Capacity, 1, MaxCapacity)
	b.checkExperts(check, "num_experts", s.Experts)
	checkTopK(check, s.TopK)
	check.Range("expert_alignment", h.Alignment, 1, protocol.MaxAlignment)
	check.Range("num_sms", c.SMs, 0, math.MaxInt32)
	if s.Tokens > s.Capacity {
		name := "topk_idx"
		if c.IsPadded() {
			name = "x"
		}
		check.Failf("%s has %d tokens, but may have at most %s, %d", name, s.Tokens, capacityName, s.Capacity)
	}
	if b.Shrinks && !c.IsPadded() {
		check.Failf("the buffer was built with enable_shrink=True, but elastic calls need every rank")
	}
	if check.Err != nil {
		return
	}
	// Kernels number the parts of all routes in 32 bits.
	if s.GroupCapacity()*s.TopK*tensor.CeilDiv(s.Hidden, protocol.PartChannels) > math.MaxInt32/2 {
		check.Failf("ranks x capacity x top-k x hidden is %d, but must be at most 2^40", s.GroupCapacity()*s.TopK*s.Hidden)
	}
	if c.WaitTimes.Present() {
		check.Dense(&c.WaitTimes, tensor.Int64, s.Ranks)
	}
	h.AssumeWorstCase(*s)
}

// checkRecord checks the tensors of an earlier dispatch through slots.
func (b *Buffer) checkRecord(check *tensor.Check, c *Call) {
	_, words := protocol.ArraysOf(c, len(b.slotIslands.ForwardedRanks), protocol.Offset)
	check.Dense(&c.Handle.Record, tensor.Int32, words)
	if c.Handle.Counted {
		check.Dense(&c.Handle.Routes, tensor.Int32, c.Handle.Arrivals, protocol.RouteColumns+c.Shape.TopK)
	}
}

// combineBytes is the least Bytes with which a combine's return regions fit.
func (b *Buffer) combineBytes(s protocol.Shape, partials protocol.Partials) int {
	_, needs := b.areas.CombineSlots(s, partials, b.slotIslands.MostReturnRegions())
	return tensor.CeilDiv(needs.MemoryBytes(), b.slotIslands.Growth(b.TopK))
}

func (b *Buffer) checkSlotsFit(check *tensor.Check, c *Call, needed int) {
	switch s := c.Shape; {
	case needed <= b.Bytes:
	case c.IsPadded():
		check.Failf("num_rdma_bytes is %d, but must be at least %d for a capacity of %d tokens, hidden size %d, top-%d and "+
			"%d experts on %d ranks: see get_low_latency_rdma_size_hint", b.Bytes, needed, s.Capacity, s.Hidden, s.TopK, s.Experts, s.Ranks)
	default:
		check.Failf("num_bytes is %d, but must be at least %d for a capacity of %d tokens, rows of %d bytes and top-%d on %d "+
			"ranks: see get_buffer_size_hint", b.Bytes, needed, s.Capacity, c.In.Values.Size(-1)*c.In.Values.DType.Bytes(), s.TopK, s.Ranks)
	}
}

// mayStream says whether a call through slots may use rings instead. They have kernels only in an elastic buffer,
// and only on one island. The CPU would gain nothing from them, and many ranks that share GPUs may have too few SMs.
func (b *Buffer) mayStream(c *Call) bool {
	hasKernels := b.IsElastic() && b.internode == nil && b.Device != tensor.CPU && (b.Ranks <= gpu.SideWarps || !b.sharesGPUs)
	if c.Operation == Dispatch {
		return hasKernels && c.Format == Plain
	}
	return hasKernels && !c.Partials().BySlot && !c.Reduction.Weighs && !c.Reduction.InRankOrder
}

// routingSizes returns the columns of the Positions of a handle through the rings, and the rows of its Sent.
func (b *Buffer) routingSizes() (places, counts int) {
	if b.internode == nil {
		return b.Ranks, b.Ranks
	}
	return b.islands.Count(), b.Ranks + b.islands.Count()
}

// checkRouting checks the tensors of an earlier dispatch through the rings.
func (b *Buffer) checkRouting(check *tensor.Check, c *Call) {
	h := &c.Handle
	places, counts := b.routingSizes()
	if (b.internode != nil) != h.Forwarded.Present() {
		check.Failf("handle comes from ranks that were on other hosts than this buffer's")
	} else if b.internode != nil {
		check.Dense(&h.Sent, tensor.Int32, counts, 1)
		check.Dense(&h.Forwarded, tensor.Int32, h.Forwarded.Size(-2), h.Forwarded.Size(-1))
	}
	check.Dense(&h.SourceEnds, tensor.Int32, b.Ranks, b.Ranks)
	check.Dense(&h.DispatchID, tensor.Int32, b.Ranks, 1)
	check.Dense(&h.Positions, tensor.Int32, c.Shape.Tokens, places)
	check.Range("the number of rows received", h.SourceTokens.Size(-1), 0, MaxRows)
}

// MaxRows is the most that a dispatch through the rings can have room for.
//
//python:export
const MaxRows = MaxRanks * protocol.MaxTokens

func (b *Buffer) fitRings(check *tensor.Check, c *Call) {
	check.Range("the number of tokens", c.Shape.Tokens, 0, protocol.MaxTokens)
	if check.Err != nil {
		return
	}
	ranks := len(b.islands.LocalPeers)
	c.Rings = c.RingsIn(b.ringsAt, b.RingBytes, ranks)
	if c.Rings.Depth == 0 {
		check.Failf("num_nvl_bytes is %d, but must be at least %d for rows of %d bytes on %d ranks: see "+
			"Config.get_nvl_buffer_size_hint", b.RingBytes, protocol.RingSignalBytes(ranks)+ranks*c.Rings.SlotBytes, c.Row.ValueBytes, ranks)
	}
}
