package ep

import (
	"fmt"
	"math"

	"moego/pkg/tensor"
)

type kind int32

const (
	dispatchKind kind = iota
	combineKind
	refusalKind
	elasticDispatchKind
	elasticRepeatKind // a dispatch with a handle
	elasticCombineKind
	barrierKind
	routeKind // the first half of a normal-mode dispatch that has no handle
	normalDispatchKind
	normalCombineKind
)

func (k kind) isNormal() bool { return k >= routeKind }

func (k kind) isElastic() bool { return k > refusalKind && k < routeKind }

// postsCaller holds for the calls without a handle that layers make.
func (k kind) postsCaller() bool {
	return k == barrierKind || k == routeKind || k == elasticDispatchKind
}

// hasFixedSize says that across islands the call's transfer has a size that follows from its signature.
func (k kind) hasFixedSize() bool { return k != refusalKind && !k.isNormal() }

// A signature is what a rank posts to all ranks at the start of a call. They must agree on all of it but the tokens.
type signature [signatureFields]int32

const (
	kindField = iota
	formatField
	capacityField
	hiddenField
	expertsField
	topKField
	dispatchIDField // of a combine: its dispatch's call number, which only the buffer's device knows; or else a Caller
	tokensField     // in normal mode, a routing call's tokens above badExpertBit
	signatureFields
)

// In normal mode the capacity and hidden fields describe the rows instead.
const (
	scaleWordsField = capacityField
	rowBytesField   = hiddenField
	intScalesBit    = 1 << 15 // of the format field, which otherwise has the code and bits of the rows' type
	badExpertBit    = 1       // of the tokens field: the rank has an expert id out of range
)

func (c *call) signature() signature {
	s := c.shape
	posted := signature{kindField: int32(c.kind), expertsField: int32(s.Experts), topKField: int32(s.TopK)}
	posted[formatField] = int32(c.rows.dtype>>16) | bit(c.rows.intScales, intScalesBit)
	if c.kind.postsCaller() {
		posted[dispatchIDField] = int32(c.caller)
	}
	if c.kind == routeKind {
		posted[tokensField] = int32(min(s.Tokens, math.MaxInt16)) << 1
	}
	if c.kind.isNormal() {
		posted[scaleWordsField], posted[rowBytesField] = int32(c.rows.scaleWords), int32(c.rows.rowBytes/tensor.VectorBytes)
		return posted
	}
	posted[capacityField], posted[hiddenField], posted[tokensField] = int32(s.Capacity), int32(s.Hidden/hiddenUnit), int32(s.Tokens)
	switch {
	case c.elasticDispatch != nil:
		posted[formatField] |= bit(c.elasticDispatch.Tokens.TopKWeights.Present(), weightsBit)
		posted[rowBytesField], posted[topKField] = int32(c.rows.rowBytes/tensor.VectorBytes), int32((s.TopK-1)|c.rows.scaleWords<<topKBits)
	case c.elasticCombine != nil:
		posted[formatField], posted[topKField] = c.reduction.format(), int32(s.TopK-1)
	default:
		posted[formatField] = int32(c.format)
	}
	return posted
}

// sizes leaves out what may differ between calls whose transfers are the same.
func (s signature) sizes() signature {
	s[dispatchIDField], s[tokensField] = 0, 0
	return s
}

// shape is that of a call that has a fixed size.
func (s signature) shape(ranks int) Shape {
	topK := int(s[topKField])
	if kind(s[kindField]).isElastic() {
		topK = topK%(1<<topKBits) + 1
	}
	return Shape{
		Ranks: ranks, Capacity: int(s[capacityField]), Hidden: int(s[hiddenField]) * hiddenUnit,
		Experts: int(s[expertsField]), TopK: topK, Tokens: int(s[tokensField]),
	}
}

func describeType(format int) string {
	scales := map[bool]string{true: " with int32 scales"}[format&intScalesBit != 0]
	return fmt.Sprintf("passed %v%s", tensor.DTypeOf(uint8(format&^intScalesBit>>8), uint8(format&^weightsBit), 1), scales)
}

// describeElasticField returns "" for a field that is as in other calls.
func describeElasticField(kind kind, field, value int) string {
	weights := map[bool]string{true: " with topk_weights", false: " without topk_weights"}[value&weightsBit != 0]
	switch {
	case field == formatField && kind == elasticCombineKind:
		return "returned a row for each " + map[int]string{0: "rank", bySlotBit: "top-k slot", byIslandBit: "host"}[value&^weightsBit] + weights
	case field == formatField:
		return describeType(value) + weights
	case field == capacityField:
		return fmt.Sprintf("passed num_max_tokens_per_rank=%d", value)
	case field == topKField:
		return fmt.Sprintf("passed a top-k of %d and %d scales a row", value%(1<<topKBits)+1, value>>topKBits)
	}
	return ""
}

func describeField(kind kind, field, value int) string {
	if text := describeElasticField(kind, field, value); kind.isElastic() && text != "" {
		return text
	}
	switch {
	case kind.isNormal() && field == formatField:
		return describeType(value)
	case field == dispatchIDField && kind.postsCaller():
		return Caller(value).describe()
	case field == dispatchIDField && value == invalidDispatchID:
		return "passed " + invalidHandle
	case kind > refusalKind && field == dispatchIDField:
		return fmt.Sprintf("passed the handle of the dispatch marked %d", value)
	case kind.isNormal() && field == scaleWordsField:
		return fmt.Sprintf("passed %d scales a row", value)
	case kind > refusalKind && field == rowBytesField:
		return fmt.Sprintf("passed rows of %d bytes", value*tensor.VectorBytes)
	}
	switch field {
	case kindField:
		return "called " + [...]string{
			dispatchKind: "low_latency_dispatch", combineKind: "low_latency_combine",
			routeKind: "dispatch", normalDispatchKind: "dispatch with a handle", normalCombineKind: "combine",
			elasticDispatchKind: "an elastic dispatch", elasticRepeatKind: "an elastic dispatch with a handle",
			elasticCombineKind: "an elastic combine", barrierKind: "barrier",
		}[value]
	case formatField:
		return "dispatched " + formatNames[value]
	case capacityField:
		return fmt.Sprintf("passed num_max_dispatch_tokens_per_rank=%d", value)
	case hiddenField:
		return fmt.Sprintf("passed a hidden size of %d", value*hiddenUnit)
	case expertsField:
		return fmt.Sprintf("passed num_experts=%d", value)
	case topKField:
		return fmt.Sprintf("passed a top-k of %d", value)
	}
	return fmt.Sprintf("passed the handle of the buffer's call number %d", value)
}
