package protocol

import (
	"math"
	"sync/atomic"

	"moego/pkg/tensor"
)

// The limits of a call. A signal has 24 bits, a fault records 16 of a signature's field, and a warp has a lane for each top-k slot.
//
//python:export
const (
	MaxRanks      = 256
	MaxExperts    = 4096
	MaxTopK       = 32
	MaxCapacity   = 32768
	MaxHidden     = 1 << 17
	MaxAlignment  = 1 << 16
	MaxScaleWords = 1<<(16-topKBits) - 1
	MaxTokens     = 1<<23 - 1 // through Rings
	MaxRowBytes   = 1 << 19   // likewise
)

// The units of a rank's memory.
//
//python:export
const (
	HiddenUnit      = tensor.VectorBytes / 2 // BF16 channels
	PartChannels    = 1024                   // a dispatch flags rows in parts of this many channels
	StripChannels   = 256                    // and a combine in strips of this many
	SignalBytes     = 8
	SignalValueBits = 24
	LineBytes       = 128 // slots start on cache lines
	StateBytes      = 4096
	SignalShare     = 8 // signals take one part in this many of an area
)

// MaxBlocks is the most that a kernel of the exchange has.
const MaxBlocks = 256

// State is the start of each rank's memory. Zeroing it resets the buffer.
type State struct {
	Broken uint64 // set by a wait that gave up
	// The completed calls. Each block has its own copy, so counting needs no sync across the grid. The CPU uses the first.
	Calls           [MaxBlocks]uint64
	RingsAreCurrent uint64                  // 0 in a new or zeroed buffer, whose rings may have marks from calls that it has forgotten
	Generation      uint64                  // which reset this is, counted from 1; 0 until the first dispatch after it
	Notices         [MaxRanks]atomic.Uint32 // the only part that peers write: see deadline.cuh
}

// Mask has the ranks that calls leave out. It lies outside the memory that users zero.
type Mask struct {
	Masked     [MaxRanks]int32 `cuda:"u32"`
	Unmaskings uint32
}

// Shape is what the ranks of a call must agree on, and its own number of tokens.
type Shape struct {
	Ranks, Capacity, Hidden, Experts, TopK int
	Tokens                                 int
}

// LocalExperts is the number of experts on each rank.
func (s Shape) LocalExperts() int { return s.Experts / s.Ranks }

// GroupCapacity is the number of tokens that can come to a rank, and so to one expert.
func (s Shape) GroupCapacity() int { return s.Ranks * s.Capacity }

// IsExpertID holds for -1 too.
func (s Shape) IsExpertID(expertID int64) bool { return expertID >= -1 && expertID < int64(s.Experts) }

// RankOf is the rank that has an expert, or -1 if the id names none.
func (s Shape) RankOf(expertID int64) int {
	if expertID < 0 || expertID >= int64(s.Experts) {
		return -1
	}
	return int(expertID) / s.LocalExperts()
}

// Areas divides a rank's memory: its own state, then two areas that calls use in turn, as a double buffer. An area has
// signals, then rows. The boundary depends only on the memory's size, so a row of one call can never pass for a signal
// of another.
type Areas struct {
	AreaBytes, SignalBytes int

	// Where ranks may be masked, each local peer has a region with two areas of its own, so that one that wakes up late
	// overwrites only its own rows. Otherwise this is 0.
	SenderRegionBytes int
}

// AreasOf divides a memory.
func AreasOf(memoryBytes int) Areas {
	share := max(0, memoryBytes-StateBytes) / 2 / SignalShare / LineBytes * LineBytes
	return Areas{AreaBytes: share * SignalShare, SignalBytes: share}
}

// Start is where a local peer writes a call.
func (a Areas) Start(call uint64, localPeer int) int {
	return StateBytes + localPeer*a.SenderRegionBytes + int(call%2)*a.AreaBytes
}

// SlotLayout places one call in an area. Offsets are in bytes from the area's start, where the signatures are.
type SlotLayout struct {
	CountsAt, ExpertsAt, PositionsAt, FlagsAt int
	RowsAt, SlotBytes                         int
}

// Needs is the room that a call takes in each half of an area.
type Needs struct{ SignalBytes, RowBytes int }

// MemoryBytes is the smallest memory whose areas meet the needs.
func (n Needs) MemoryBytes() int {
	share := tensor.Align(max(n.SignalBytes, tensor.CeilDiv(n.RowBytes, SignalShare-1)), LineBytes)
	return StateBytes + 2*SignalShare*share
}

// SignatureWords is SignatureFields, for the size hints.
//
//python:export
const SignatureWords = SignatureFields

// SignatureBytes is the room for all ranks' signatures.
func SignatureBytes(ranks int) int { return ranks * SignatureFields * SignalBytes }

// dispatchSlotBytes has room for the weights of packed rows.
func dispatchSlotBytes(row RowFormat, padded bool, topK int) int {
	if padded {
		topK = 0
	}
	return tensor.Align(row.WeightsAt()+4*topK, LineBytes)
}

// DispatchSlots places the signals of numbering.cuh and slots_dispatch.cuh, and a slot for each token of each rank.
func (a Areas) DispatchSlots(s Shape, row RowFormat, padded bool) (SlotLayout, Needs) {
	l := SlotLayout{CountsAt: SignatureBytes(s.Ranks), RowsAt: a.SignalBytes, SlotBytes: dispatchSlotBytes(row, padded, s.TopK)}
	l.ExpertsAt = l.CountsAt + (s.Experts+2*s.Ranks)*SignalBytes
	l.PositionsAt = l.ExpertsAt + s.GroupCapacity()*s.TopK*SignalBytes
	l.FlagsAt = l.PositionsAt + s.GroupCapacity()*(s.TopK+1)*SignalBytes
	return l, Needs{l.FlagsAt + s.GroupCapacity()*row.Parts*SignalBytes, s.GroupCapacity() * l.SlotBytes}
}

// Partials is what the ranks must agree on about the partial sums of a combine through slots. See partials.cuh.
type Partials struct {
	Padded   bool
	BySlot   bool // there is one for each top-k slot, and not for each rank
	ByIsland bool // each island's are summed, this one's too. Of padded rows, only the other islands' are
	Weights  bool // go back with them
}

// Partials describes a combine's. Planning has ruled out a Reduction that does not apply.
func (c *Call) Partials() Partials {
	return Partials{c.IsPadded(), c.IsExpanded() && !c.Reduction.OnRanks, c.Reduction.OnIslands, c.ReturnsWeights()}
}

// ReturnSlots is how many a token has.
func (p Partials) ReturnSlots(s Shape) int {
	switch {
	case p.Padded:
		return min(s.TopK, s.Experts)
	case p.BySlot:
		return s.TopK
	}
	return min(s.TopK, s.Ranks)
}

// MessageSlots is how many a token has in a message between islands.
func (p Partials) MessageSlots(s Shape) int {
	if p.ByIsland || p.Padded {
		return 1
	}
	return p.ReturnSlots(s)
}

func (p Partials) slotBytes(s Shape) int {
	if p.Padded {
		return 2 * s.Hidden
	}
	return tensor.Align(2*s.Hidden+4*s.TopK, LineBytes)
}

// CombineSlots places the flags of slots_combine.cuh, and some regions of return slots: the rank's own, and one for each
// other rank that it forwards for.
func (a Areas) CombineSlots(s Shape, p Partials, returnRegions int) (SlotLayout, Needs) {
	l := SlotLayout{FlagsAt: SignatureBytes(s.Ranks), RowsAt: a.SignalBytes, SlotBytes: p.slotBytes(s)}
	slots := s.Capacity * p.ReturnSlots(s)
	return l, Needs{l.FlagsAt + slots*tensor.CeilDiv(s.Hidden, StripChannels)*SignalBytes, returnRegions * slots * l.SlotBytes}
}

// The sizes of rings.
//
//python:export
const (
	MaxRingDepth   = 512 // enough to keep every warp busy; a deeper ring would only fall out of L2
	RingCountBytes = (MaxRanks + MaxExperts) * SignalBytes
)

// Slots are quicker than rings until a rank's rows no longer stay in L2 between their sender and their receiver.
const (
	fewestStreamedTokens = 512
	mostSlotBytes        = 16 << 20
	leastUsefulDepth     = 64
)

// RingLayout places the rings that rings.cuh describes. Offsets are in bytes, from the start of a rank's memory or, for
// a call through Slots, of its area.
type RingLayout struct {
	CountsAt, FilledAt, FreedAt, SlotsAt int
	RingBytes, SlotBytes                 int
	UsedBytes                            int32 // of a slot
	Depth                                int32
	MostSlotTokens                       int32 // a call through Slots uses the rings if any rank has more
	PeerWarps                            int32 // that take the row side for each peer, in the current launch
}

// NoRings is the layout of a call that stays in its slots.
var NoRings = RingLayout{MostSlotTokens: math.MaxInt32}

// RingSignalBytes does not depend on the call, so a row of one call can never pass for a signal of another.
func RingSignalBytes(ranks int) int { return RingCountBytes + 2*ranks*MaxRingDepth*SignalBytes }

// ringSlots sizes those of rings_dispatch.cuh and rings_combine.cuh.
func (c *Call) ringSlots() RingLayout {
	words := c.Shape.TopK
	if c.Operation == Dispatch {
		words += c.Shape.TopK + 1
	}
	if c.Operation == Dispatch && c.Flow == Slots {
		words += c.Shape.TopK
	}
	bytes := c.Row.WeightsAt() + 4*words
	return RingLayout{UsedBytes: int32(tensor.Align(bytes, tensor.VectorBytes)), SlotBytes: tensor.Align(bytes, LineBytes)}
}

// CompactedSlotBytes is the size of a ring's slot between islands. While routing, it has room for the token's row of InRank.
func (c *Call) CompactedSlotBytes() int {
	if c.Continues && !c.Repeats && c.Operation == Dispatch {
		return int(c.Rings.UsedBytes) + tensor.Align(c.Shape.Ranks, tensor.VectorBytes)
	}
	return int(c.Rings.UsedBytes)
}

// RingsIn lays out a call's rings for some ranks, in some bytes from an offset on. A depth of 0 means that they do not
// fit.
func (c *Call) RingsIn(offset, bytes, ranks int) RingLayout {
	l := c.ringSlots()
	l.CountsAt, l.FilledAt, l.SlotsAt = offset, offset+RingCountBytes, offset+RingSignalBytes(ranks)
	l.FreedAt = l.FilledAt + ranks*MaxRingDepth*SignalBytes
	l.Depth = int32(min(MaxRingDepth, max(0, bytes-RingSignalBytes(ranks))/ranks/l.SlotBytes))
	l.RingBytes = int(l.Depth) * l.SlotBytes
	return l
}

// RingsInArea lays out the rings of packed rows. Their marks follow the call's other signals. A dispatch keeps each
// sender's ring within its own slots, since a sender with few tokens fills those before it knows of the others'.
func (c *Call) RingsInArea(a Areas, needs Needs) RingLayout {
	l, ranks := c.ringSlots(), c.Shape.Ranks
	l.MostSlotTokens = int32(max(fewestStreamedTokens, mostSlotBytes/l.SlotBytes))
	l.RingBytes = c.Shape.Capacity * c.Slots.SlotBytes
	if c.Operation == Combine {
		l.RingBytes = (a.AreaBytes - a.SignalBytes) / ranks / LineBytes * LineBytes
	}
	depth := min(MaxRingDepth, l.RingBytes/l.SlotBytes, (a.SignalBytes-needs.SignalBytes)/(2*ranks*SignalBytes))
	if depth < leastUsefulDepth || c.Shape.Capacity <= int(l.MostSlotTokens) {
		return NoRings
	}
	l.Depth, l.SlotsAt = int32(depth), c.Slots.RowsAt
	l.FilledAt, l.FreedAt = needs.SignalBytes, needs.SignalBytes+ranks*depth*SignalBytes
	return l
}
