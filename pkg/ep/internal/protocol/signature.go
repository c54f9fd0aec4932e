package protocol

import (
	"fmt"
	"math"

	"moego/pkg/tensor"
)

// Kind is what a signature says of a call's choices, besides its format.
type Kind int32

// The kinds.
const (
	paddedDispatchKind Kind = iota
	paddedCombineKind
	RefusalKind
	packedDispatchKind
	packedRepeatKind
	packedCombineKind
	barrierKind
	routeKind // the first half of a dispatch through Rings that has no handle
	ringDispatchKind
	ringCombineKind
)

var kindNames = [...]string{
	paddedDispatchKind: "low_latency_dispatch", paddedCombineKind: "low_latency_combine",
	packedDispatchKind: "an elastic dispatch", packedRepeatKind: "an elastic dispatch with a handle",
	packedCombineKind: "an elastic combine", barrierKind: "barrier",
	routeKind: "dispatch", ringDispatchKind: "dispatch with a handle", ringCombineKind: "combine",
}

func (c *Call) kind() Kind {
	dispatch, repeat, combine := packedDispatchKind, packedRepeatKind, packedCombineKind
	switch {
	case c.Operation == Refusal:
		return RefusalKind
	case c.Operation == Barrier:
		return barrierKind
	case c.Flow == Rings:
		dispatch, repeat, combine = routeKind, ringDispatchKind, ringCombineKind
	case c.IsPadded():
		dispatch, combine = paddedDispatchKind, paddedCombineKind
	}
	switch {
	case c.Operation == Combine:
		return combine
	case c.Repeats:
		return repeat
	}
	return dispatch
}

func (k Kind) isPadded() bool     { return k < RefusalKind }
func (k Kind) isPacked() bool     { return k > RefusalKind && k < barrierKind }
func (k Kind) throughRings() bool { return k >= routeKind }

// postsCaller holds for the calls without a handle that layers make.
func (k Kind) postsCaller() bool {
	return k == barrierKind || k == routeKind || k == packedDispatchKind
}

// A Signature is what a rank posts to all ranks at the start of a call. They must agree on all of it but the tokens.
type Signature [SignatureFields]int32

// The fields of a Signature.
const (
	kindField     = iota
	formatField   // the Format of padded rows; otherwise the type of the rows, or for a combine the Partials
	capacityField // through Rings, the scales of a row instead
	rowSizeField  // in vectors: of a row as it travels, or of a padded row before any cast
	expertsField
	topKField       // of packed rows, less one, and above topKBits the scales of a row
	DispatchIDField // of a call with a handle, which only the buffer's device knows; or else a Caller
	TokensField     // through Rings, above BadExpertBit
	SignatureFields
)

// BadExpertBit says that a rank has an expert id out of range.
const BadExpertBit = 1

const topKBits = 5

// The bits of the format field that the code and the size of a type leave free.
const (
	weightsBit   = 1 << iota // top-k weights go with the rows
	bySlotBit                // of a combine
	byIslandBit              // likewise
	castBit      = bySlotBit // of a dispatch
	intScalesBit = 1 << 15
)

func bit(is bool, value int32) int32 {
	if is {
		return value
	}
	return 0
}

// Signature leaves out a handle's dispatch id.
func (c *Call) Signature() Signature {
	s, kind := c.Shape, c.kind()
	posted := Signature{
		kindField: int32(kind), capacityField: int32(s.Capacity), rowSizeField: int32(c.Row.ValueBytes / tensor.VectorBytes),
		expertsField: int32(s.Experts), topKField: int32(s.TopK), TokensField: int32(s.Tokens),
	}
	posted[formatField] = int32(c.Row.DType>>16) | bit(c.Row.ScaleWords > 0 && c.Row.ScalesDType != tensor.Float32, intScalesBit)
	if kind.postsCaller() {
		posted[DispatchIDField] = int32(c.Caller)
	}
	switch partials := c.Partials(); {
	case kind.throughRings():
		posted[capacityField], posted[TokensField] = int32(c.Row.ScaleWords), int32(min(s.Tokens, math.MaxInt16))<<1
	case kind.isPadded():
		posted[formatField], posted[rowSizeField] = int32(c.Format), int32(s.Hidden/HiddenUnit)
	case kind == packedCombineKind:
		posted[formatField] = bit(partials.Weights, weightsBit) | bit(partials.BySlot, bySlotBit) | bit(partials.ByIsland, byIslandBit)
		posted[topKField] = int32(s.TopK - 1)
	case c.Operation == Dispatch:
		posted[formatField] |= bit(c.In.TopKWeights.Present(), weightsBit) | bit(c.Format != Plain, castBit)
		posted[topKField] = int32((s.TopK - 1) | c.Row.ScaleWords<<topKBits)
	}
	return posted
}

// Sizes leaves out what may differ between calls whose transfers are the same.
func (s Signature) Sizes() Signature {
	s[DispatchIDField], s[TokensField] = 0, 0
	return s
}

// describe recovers as much of a call through Slots as the size of its messages depends on.
func (s Signature) describe(ranks int) (Operation, Shape, RowFormat, Partials) {
	kind, format := Kind(s[kindField]), s[formatField]
	shape := Shape{
		Ranks: ranks, Capacity: int(s[capacityField]), Hidden: int(s[rowSizeField]) * HiddenUnit,
		Experts: int(s[expertsField]), TopK: int(s[topKField]),
	}
	if kind.isPacked() {
		shape.TopK = shape.TopK%(1<<topKBits) + 1
	}
	switch kind {
	case paddedDispatchKind:
		return Dispatch, shape, Format(format).Row(shape.Hidden), Partials{Padded: true}
	case paddedCombineKind:
		return Combine, shape, RowFormat{}, Partials{Padded: true}
	case packedDispatchKind, packedRepeatKind:
		return Dispatch, shape, PlainRow(2*shape.Hidden, int(s[topKField]>>topKBits), 0, 0), Partials{}
	case packedCombineKind:
		return Combine, shape, RowFormat{}, Partials{BySlot: format&bySlotBit != 0, ByIsland: format&byIslandBit != 0}
	}
	return Barrier, shape, RowFormat{}, Partials{}
}

func describeFormat(kind Kind, value int) string {
	if kind.isPadded() {
		return "dispatched " + formats[value].name
	}
	weights := ""
	if kind.isPacked() {
		weights = map[bool]string{true: " with topk_weights", false: " without topk_weights"}[value&weightsBit != 0]
	}
	if kind == packedCombineKind {
		return "returned a row for each " + map[int]string{0: "rank", bySlotBit: "top-k slot", byIslandBit: "host"}[value&^weightsBit] + weights
	}
	text := fmt.Sprint("passed ", tensor.DTypeOf(uint8(value&^intScalesBit>>8), uint8(value&^(weightsBit|castBit)), 1))
	if value&castBit != 0 {
		text += " cast from bfloat16"
	}
	if value&intScalesBit != 0 {
		text += " with int32 scales"
	}
	return text + weights
}

func describeDispatchID(kind Kind, value int) string {
	switch {
	case kind.postsCaller():
		return Caller(value).describe()
	case value == InvalidDispatchID:
		return "passed " + invalidHandle
	case kind.isPadded():
		return fmt.Sprintf("passed the handle of the buffer's call number %d", value)
	}
	return fmt.Sprintf("passed the handle of the dispatch marked %d", value)
}

// describeField says what a rank must have done to post a value.
func describeField(kind Kind, field, value int) string {
	switch {
	case field == kindField:
		return "called " + kindNames[value]
	case field == formatField:
		return describeFormat(kind, value)
	case field == capacityField && kind.throughRings():
		return fmt.Sprintf("passed %d scales a row", value)
	case field == capacityField:
		return fmt.Sprintf("passed %s=%d", CapacityName(kind.isPadded()), value)
	case field == rowSizeField && kind.isPadded():
		return fmt.Sprintf("passed a hidden size of %d", value*HiddenUnit)
	case field == rowSizeField:
		return fmt.Sprintf("passed rows of %d bytes", value*tensor.VectorBytes)
	case field == expertsField:
		return fmt.Sprintf("passed num_experts=%d", value)
	case field == topKField && kind.isPacked():
		return fmt.Sprintf("passed a top-k of %d and %d scales a row", value%(1<<topKBits)+1, value>>topKBits)
	case field == topKField:
		return fmt.Sprintf("passed a top-k of %d", value)
	}
	return describeDispatchID(kind, value)
}

// CapacityName is what users call the capacity.
func CapacityName(padded bool) string {
	if padded {
		return "num_max_dispatch_tokens_per_rank"
	}
	return "num_max_tokens_per_rank"
}

// Caller says which of the layers that share a buffer a call is for, and which pass. It is part of the signature, so
// that tokens never reach another layer's experts. Zero is a call that no layer makes.
type Caller uint16

// maxLayers keeps a Caller below InvalidDispatchID, whose field of the signature it shares.
const maxLayers = InvalidDispatchID/2 - 1

// CallerOf names a pass of a buffer's layer. Layers are numbered from 0, in the order in which they were built.
func CallerOf(layer int, backward bool) Caller {
	return Caller(2*(layer%maxLayers+1) + int(bit(backward, 1)))
}

func (c Caller) describe() string {
	if c == 0 {
		return "used the buffer directly"
	}
	pass := "forward"
	if c%2 == 1 {
		pass = "backward"
	}
	return fmt.Sprintf("ran the %s pass of the group's layer %d", pass, c/2-1)
}
