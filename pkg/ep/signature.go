package ep

import (
	"fmt"

	"moego/pkg/tensor"
)

type kind int32

const (
	dispatchKind kind = iota
	combineKind
	refusalKind
	routeKind // the first half of a normal-mode dispatch that has no handle
	scatterKind
	gatherKind
)

func (k kind) isNormal() bool { return k >= routeKind }

// A signature is what a rank announces at the start of a call. All ranks must agree on all of it but the tokens.
type signature [signatureFields]int32

const (
	kindField = iota
	formatField
	capacityField
	hiddenField
	expertsField
	topKField
	originField // of a combine: its dispatch's call number, which only the buffer's device knows
	tokensField // in normal mode, whether the rank has an expert id out of range
	signatureFields
)

// In normal mode the capacity and hidden fields describe the rows instead.
const (
	scaleWordsField = capacityField
	rowBytesField   = hiddenField
	intScalesBit    = 1 << 15 // of the format field, which otherwise has the code and bits of the rows' type
)

func (c *call) signature() signature {
	s := c.shape
	announced := signature{kindField: int32(c.kind), expertsField: int32(s.Experts), topKField: int32(s.TopK)}
	if c.kind.isNormal() {
		if announced[formatField] = int32(c.rows.dtype >> 16); c.rows.intScales {
			announced[formatField] |= intScalesBit
		}
		announced[scaleWordsField], announced[rowBytesField] = int32(c.rows.scaleWords), int32(c.rows.rowBytes/tensor.VectorBytes)
	} else {
		announced[formatField], announced[capacityField] = int32(c.format), int32(s.Capacity)
		announced[hiddenField], announced[tokensField] = int32(s.Hidden/hiddenUnit), int32(s.Tokens)
	}
	return announced
}

// sizes leaves out what may differ between calls whose transfers are the same.
func (s signature) sizes() signature {
	s[originField], s[tokensField] = 0, 0
	return s
}

// shape is that of a low-latency call.
func (s signature) shape(ranks int) Shape {
	return Shape{
		Ranks: ranks, Capacity: int(s[capacityField]), Hidden: int(s[hiddenField]) * hiddenUnit,
		Experts: int(s[expertsField]), TopK: int(s[topKField]), Tokens: int(s[tokensField]),
	}
}

func describeField(kind kind, field, value int) string {
	switch {
	case kind.isNormal() && field == formatField:
		scales := map[bool]string{true: " with int32 scales"}[value&intScalesBit != 0]
		return fmt.Sprintf("passed %v%s", tensor.DTypeOf(uint8(value&^intScalesBit>>8), uint8(value), 1), scales)
	case kind.isNormal() && field == originField:
		return fmt.Sprintf("passed the handle of the dispatch marked %d", value)
	case field == originField && value == voidOrigin:
		return "passed " + voidHandle
	case kind.isNormal() && field == scaleWordsField:
		return fmt.Sprintf("passed %d scales a row", value)
	case kind.isNormal() && field == rowBytesField:
		return fmt.Sprintf("passed rows of %d bytes", value*tensor.VectorBytes)
	}
	switch field {
	case kindField:
		return "called " + [...]string{
			dispatchKind: "low_latency_dispatch", combineKind: "low_latency_combine",
			routeKind: "dispatch", scatterKind: "dispatch with a handle", gatherKind: "combine",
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
