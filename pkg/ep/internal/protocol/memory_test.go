package protocol

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"moego/pkg/tensor"
)

// region is a range of bytes that a call writes.
type region struct {
	name                 string
	at, bytes, alignment int
}

func signals(name string, at, count int) region {
	return region{name, at, count * SignalBytes, SignalBytes}
}

// requireInOrder has each region aligned, after the one before it, and between start and end.
func requireInOrder(t *testing.T, c *Call, start, end int, regions ...region) {
	t.Helper()
	for _, r := range regions {
		if r.at < start || r.at+r.bytes > end || r.at%r.alignment != 0 {
			require.Failf(t, "a region is out of place", "%+v must be aligned and within [%d, %d) for %+v", r, start, end, c.Plan)
		}
		start = r.at + r.bytes
	}
}

// drawSize is at most 2^bits. It favours small sizes, where signals and not rows fill the memory.
func drawSize(draw *rand.Rand, bits int) int { return 1 + draw.IntN(2<<draw.IntN(bits)) }

// drawCall has a shape and a row, but no place yet.
func drawCall(draw *rand.Rand, operation Operation, layout Layout) *Call {
	c := &Call{Operation: operation, Layout: layout}
	s := &c.Shape
	*s = Shape{Ranks: 1 + draw.IntN(16), Capacity: 1 + draw.IntN(MaxCapacity), Hidden: HiddenUnit * drawSize(draw, 11), TopK: 1 + draw.IntN(MaxTopK)}
	s.Experts = s.Ranks * (1 + draw.IntN(64))
	switch {
	case operation == Combine:
		c.Row = Plain.Row(s.Hidden)
	case c.IsPadded():
		s.Hidden = tensor.Align(s.Hidden, 64) // which every format can have
		c.Row = Format(draw.IntN(len(formats))).Row(s.Hidden)
	default:
		c.Row = PlainRow(2*s.Hidden, draw.IntN(2)*draw.IntN(200), tensor.E4M3, tensor.Float32)
	}
	return c
}

// drawAreas divides the least memory that meets some needs, or a little more.
func drawAreas(t *testing.T, draw *rand.Rand, needs Needs) Areas {
	t.Helper()
	bytes := needs.MemoryBytes() + draw.IntN(2)*drawSize(draw, 22)
	a := AreasOf(bytes)
	requireInOrder(t, &Call{}, StateBytes, bytes,
		region{"the even area", a.Start(0, 0), a.AreaBytes, LineBytes}, region{"the odd area", a.Start(1, 0), a.AreaBytes, LineBytes})
	return a
}

// requireSlotHolds has a ring's slot take a row and some words for each top-k slot.
func requireSlotHolds(t *testing.T, c *Call, wordsPerTopK int) {
	t.Helper()
	requireInOrder(t, c, 0, int(c.Rings.UsedBytes), region{"a row", 0, c.Row.WeightsAt() + 4*wordsPerTopK*c.Shape.TopK, 1})
	require.LessOrEqual(t, int(c.Rings.UsedBytes), c.Rings.SlotBytes)
	require.LessOrEqual(t, int(c.Rings.Depth)*c.Rings.SlotBytes, c.Rings.RingBytes)
	require.Zero(t, c.Rings.UsedBytes%tensor.VectorBytes)
	require.Zero(t, (c.Rings.SlotBytes|c.Rings.RingBytes)%LineBytes)
}

// checkRingsInArea says whether a call of packed rows has any rings.
func checkRingsInArea(t *testing.T, c *Call, a Areas, needs Needs, wordsPerTopK int) bool {
	t.Helper()
	if c.Rings = c.RingsInArea(a, needs); c.Rings == NoRings {
		return false
	}
	l, ranks := c.Rings, c.Shape.Ranks
	marks := ranks * int(l.Depth)
	require.Positive(t, marks)
	requireInOrder(t, c, needs.SignalBytes, a.SignalBytes, signals("filled", l.FilledAt, marks), signals("freed", l.FreedAt, marks))
	requireInOrder(t, c, a.SignalBytes, a.AreaBytes, region{"the rings", l.SlotsAt, ranks * l.RingBytes, LineBytes})
	requireSlotHolds(t, c, wordsPerTopK)
	return true
}

func TestADispatchStaysInsideTheMemoryThatItAsksFor(t *testing.T) {
	draw, withRings := rand.New(rand.NewPCG(3, 4)), 0
	for range 3000 {
		c := drawCall(draw, Dispatch, Layout(draw.IntN(3)))
		s, rows := c.Shape, c.Shape.GroupCapacity()
		_, needs := Areas{}.DispatchSlots(s, c.Row, c.IsPadded())
		a := drawAreas(t, draw, needs)
		c.Slots, _ = a.DispatchSlots(s, c.Row, c.IsPadded())

		l := c.Slots
		require.LessOrEqual(t, needs.SignalBytes, a.SignalBytes)
		requireInOrder(t, c, 0, needs.SignalBytes,
			signals("signatures", 0, s.Ranks*SignatureFields), signals("counts", l.CountsAt, s.Experts+2*s.Ranks),
			signals("experts", l.ExpertsAt, rows*s.TopK), signals("positions", l.PositionsAt, rows*(s.TopK+1)),
			signals("flags", l.FlagsAt, rows*c.Row.Parts))
		requireInOrder(t, c, a.SignalBytes, a.AreaBytes, region{"the slots", l.RowsAt, rows * l.SlotBytes, LineBytes})
		require.Zero(t, l.SlotBytes%LineBytes)
		if c.IsPadded() {
			require.LessOrEqual(t, c.Row.WeightsAt(), l.SlotBytes)
			continue
		}
		require.LessOrEqual(t, c.Row.WeightsAt()+4*s.TopK, l.SlotBytes)
		if checkRingsInArea(t, c, a, needs, 3) {
			require.Equal(t, [2]int{l.RowsAt, s.Capacity * l.SlotBytes}, [2]int{c.Rings.SlotsAt, c.Rings.RingBytes}, "a ring must lie in its sender's slots")
			withRings++
		}
	}
	require.Greater(t, withRings, 100)
}

func TestACombineStaysInsideTheMemoryThatItAsksFor(t *testing.T) {
	draw, withRings := rand.New(rand.NewPCG(9, 10)), 0
	for range 3000 {
		c, regions := drawCall(draw, Combine, Layout(draw.IntN(3))), 1+draw.IntN(3)
		c.Reduction.OnRanks = draw.IntN(2) == 0
		s, p := c.Shape, c.Partials()
		_, needs := Areas{}.CombineSlots(s, p, regions)
		a := drawAreas(t, draw, needs)
		c.Slots, _ = a.CombineSlots(s, p, regions)

		l, slots := c.Slots, s.Capacity*p.ReturnSlots(s)
		require.LessOrEqual(t, needs.SignalBytes, a.SignalBytes)
		requireInOrder(t, c, 0, needs.SignalBytes,
			signals("signatures", 0, s.Ranks*SignatureFields), signals("flags", l.FlagsAt, slots*tensor.CeilDiv(s.Hidden, StripChannels)))
		requireInOrder(t, c, a.SignalBytes, a.AreaBytes, region{"the return slots", l.RowsAt, regions * slots * l.SlotBytes, LineBytes})
		require.Zero(t, l.SlotBytes%tensor.VectorBytes)
		if c.IsPadded() {
			require.LessOrEqual(t, c.Row.ValueBytes, l.SlotBytes)
			continue
		}
		require.LessOrEqual(t, c.Row.ValueBytes+4*s.TopK, l.SlotBytes)
		if checkRingsInArea(t, c, a, needs, 1) {
			withRings++
		}
	}
	require.Greater(t, withRings, 100)
}

func TestRingsStayInsideTheirOwnMemoryAndFillIt(t *testing.T) {
	draw := rand.New(rand.NewPCG(11, 12))
	for range 3000 {
		c, wordsPerTopK := drawCall(draw, Combine, ByToken), 1
		if draw.IntN(2) == 0 {
			c, wordsPerTopK = drawCall(draw, Dispatch, ByToken), 2
		}
		ranks, offset, bytes := c.Shape.Ranks, LineBytes*draw.IntN(1000), draw.IntN(1<<(16+draw.IntN(14)))
		c.Flow = Rings
		c.Rings = c.RingsIn(offset, bytes, ranks)

		l := c.Rings
		if l.Depth < MaxRingDepth {
			require.Greater(t, l.SlotsAt+ranks*(l.RingBytes+l.SlotBytes), offset+bytes, "deeper rings would have fitted")
		}
		if l.Depth == 0 {
			continue
		}
		marks := ranks * int(l.Depth)
		requireInOrder(t, c, offset, offset+bytes,
			signals("counts", l.CountsAt, MaxRanks+MaxExperts), signals("filled", l.FilledAt, marks), signals("freed", l.FreedAt, marks),
			region{"the rings", l.SlotsAt, ranks * l.RingBytes, LineBytes})
		requireSlotHolds(t, c, wordsPerTopK)
	}
}
