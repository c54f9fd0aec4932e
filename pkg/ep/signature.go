package ep

import "fmt"

type kind int32

const (
	dispatchKind kind = iota
	combineKind
	refusalKind
)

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
	tokensField
	signatureFields
)

func signatureOf(kind kind, s Shape, format Format) signature {
	return signature{
		kindField: int32(kind), formatField: int32(format), capacityField: int32(s.Capacity),
		hiddenField: int32(s.Hidden / scaleBlock), expertsField: int32(s.Experts), topKField: int32(s.TopK),
		tokensField: int32(s.Tokens),
	}
}

func describeField(field, value int) string {
	switch field {
	case kindField:
		return [...]string{"called low_latency_dispatch", "called low_latency_combine"}[value]
	case formatField:
		return "dispatched " + formatNames[value]
	case capacityField:
		return fmt.Sprintf("passed num_max_dispatch_tokens_per_rank=%d", value)
	case hiddenField:
		return fmt.Sprintf("passed a hidden size of %d", value*scaleBlock)
	case expertsField:
		return fmt.Sprintf("passed num_experts=%d", value)
	case topKField:
		return fmt.Sprintf("passed a top-k of %d", value)
	}
	return fmt.Sprintf("passed the handle of the buffer's call number %d", value)
}
