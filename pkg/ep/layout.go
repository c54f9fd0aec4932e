package ep

import (
	"math"

	"moego/pkg/tensor"
)

// The limits of a call. Signals carry 16-bit values, and a warp has a lane for each top-k slot.
const (
	MaxRanks    = 256
	MaxExperts  = 4096
	MaxTopK     = 32
	MaxCapacity = 32768
	MaxHidden   = 1 << 17
)

const (
	scaleBlock   = 128
	hiddenUnit   = tensor.VectorBytes / 2 // BF16 channels
	partChannels = 1024                   // rows are flagged in parts of this many channels
	signalBytes  = 8
	alignment    = 128
	stateBytes   = 4096
	signalShare  = 8 // signals take one part in this many of an area
)

// Shape is what the ranks of a call must agree on, and its own number of tokens.
type Shape struct {
	Ranks, Capacity, Hidden, Experts, TopK int
	Tokens                                 int
}

// LocalExperts is the number of experts on each rank.
func (s Shape) LocalExperts() int { return s.Experts / s.Ranks }

// ExpertRows is the number of rows that one expert has room for.
func (s Shape) ExpertRows() int { return s.Ranks * s.Capacity }

// RouteWords is the length of the record that a dispatch leaves for its combine: see Routes in call.cuh.
func (s Shape) RouteWords() int { return (s.Ranks+1)*s.Capacity*s.TopK + 1 }

// RecordWords is the length of one int32 tensor that holds a Delivery's Runs, SourceTokens and Routes, in that order.
func (s Shape) RecordWords() int { return s.Experts*(2+s.Capacity) + s.RouteWords() }

func (s Shape) parts() int { return tensor.CeilDiv(s.Hidden, partChannels) }

// returnSlot is where a token's row comes back to. A token has no more such slots than there are experts.
func (s Shape) returnSlot(token, topKSlot, expert int) int {
	if s.TopK <= s.Experts {
		return token*s.TopK + topKSlot
	}
	return token*s.Experts + expert
}

func (s Shape) check(c *tensor.Check) {
	c.Range("num_max_dispatch_tokens_per_rank", s.Capacity, 1, MaxCapacity)
	c.Range("num_experts", s.Experts, 1, MaxExperts)
	c.Range("the hidden size, the last size of x,", s.Hidden, hiddenUnit, MaxHidden)
	c.Multiple("the hidden size, the last size of x,", s.Hidden, hiddenUnit)
	c.Range("top-k, the last size of topk_idx,", s.TopK, 1, MaxTopK)
	if s.Experts%s.Ranks != 0 {
		c.Failf("num_experts is %d, but must be a multiple of the number of ranks, %d", s.Experts, s.Ranks)
	}
	if s.Tokens > s.Capacity {
		c.Failf("x has %d tokens, but may have at most num_max_dispatch_tokens_per_rank, %d", s.Tokens, s.Capacity)
	}
	// Kernels number the parts of all routes in 32 bits.
	if c.Err == nil && s.ExpertRows()*s.TopK*s.parts() > math.MaxInt32/2 {
		c.Failf("ranks x capacity x top-k x hidden is %d, but must be at most 2^40", s.ExpertRows()*s.TopK*s.Hidden)
	}
}

// areas divides a rank's memory: its own state, then two areas that calls use in turn, as a double buffer. An area has
// signals, then rows. The boundary depends only on the memory's size, so a row of one call can never pass for a signal
// of another.
type areas struct {
	areaBytes, signalBytes int

	// Where ranks may be masked, each sender has a region with two areas of its own, so that one that wakes up late
	// overwrites only its own rows. Otherwise this is 0.
	senderRegionBytes int
}

func areasOf(memoryBytes int) areas {
	share := max(0, memoryBytes-stateBytes) / 2 / signalShare / alignment * alignment
	return areas{areaBytes: share * signalShare, signalBytes: share}
}

func (a areas) start(call uint64, sender int) int {
	return stateBytes + sender*a.senderRegionBytes + int(call%2)*a.areaBytes
}

// layout places one call in an area. Offsets are in bytes from the area's start, where the signatures are.
type layout struct {
	countsAt, expertsAt, positionsAt, flagsAt int
	rowsAt, rowBytes                          int
}

// needs is the room that a call takes in each half of an area.
type needs struct{ signalBytes, rowBytes int }

func signatureBytes(ranks int) int { return ranks * signatureFields * signalBytes }

func (a areas) dispatchLayout(s Shape, format Format) (layout, needs) {
	l := layout{countsAt: signatureBytes(s.Ranks), rowsAt: a.signalBytes}
	l.expertsAt = l.countsAt + s.Experts*signalBytes
	l.positionsAt = l.expertsAt + s.ExpertRows()*s.TopK*signalBytes
	l.flagsAt = l.positionsAt + s.ExpertRows()*s.TopK*signalBytes
	values, scales := format.bytes(s.Hidden)
	l.rowBytes = tensor.Align(values+scales, alignment)
	return l, needs{l.flagsAt + s.ExpertRows()*s.parts()*signalBytes, s.ExpertRows() * l.rowBytes}
}

// combineLayout has some regions of return slots: the rank's own, and one for each other rank that it forwards for.
func (a areas) combineLayout(s Shape, returnRegions int) (layout, needs) {
	l := layout{flagsAt: signatureBytes(s.Ranks), rowsAt: a.signalBytes, rowBytes: 2 * s.Hidden}
	return l, needs{l.flagsAt + returnRegions*s.returnSlots()*s.parts()*signalBytes, returnRegions * s.returnRegionBytes()}
}

func (s Shape) returnSlots() int { return s.Capacity * min(s.TopK, s.Experts) }

func (s Shape) returnRegionBytes() int { return s.returnSlots() * 2 * s.Hidden }

// message is what a dispatch sends to an island: expert ids, and then slots.
type message struct{ rowsAt, bytes int }

func (s Shape) message(slotBytes int) message {
	rowsAt := tensor.Align(8*s.Capacity*s.TopK, alignment)
	return message{rowsAt, rowsAt + s.Capacity*slotBytes}
}

// memoryBytes is the smallest memory whose areas meet the needs.
func (n needs) memoryBytes() int {
	share := tensor.Align(max(n.signalBytes, tensor.CeilDiv(n.rowBytes, signalShare-1)), alignment)
	return stateBytes + 2*signalShare*share
}

// MemoryBytes is the memory that a rank needs for a dispatch of this shape and its combine.
func (s Shape) MemoryBytes(format Format) int {
	_, dispatch := areas{}.dispatchLayout(s, format)
	_, combine := areas{}.combineLayout(s, 1)
	return max(dispatch.memoryBytes(), combine.memoryBytes())
}
