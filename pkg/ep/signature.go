package ep

import "fmt"

// Format is what dispatch sends rows as.
type Format int

// The formats. Those after BF16 are in the order of ScaleFormat in formats.cuh.
const (
	BF16               Format = iota
	FP8                       // E4M3 with an FP32 scale for each 128 values
	FP8PowersOfTwo            // the same, with scales rounded up to powers of two
	FP8PackedExponents        // the same again, with the scales delivered as four exponent bytes to a word
)

// FormatOf reads the flags of low_latency_dispatch. Without useFP8 the other two mean nothing.
func FormatOf(useFP8, roundScale, useUE8M0 bool) (Format, error) {
	switch {
	case !useFP8:
		return BF16, nil
	case useUE8M0 && !roundScale:
		return 0, fmt.Errorf("use_ue8m0 is True, but then round_scale must be True too")
	case useUE8M0:
		return FP8PackedExponents, nil
	case roundScale:
		return FP8PowersOfTwo, nil
	}
	return FP8, nil
}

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
		return "dispatched " + [...]string{"BF16", "FP8", "FP8 with round_scale", "FP8 with use_ue8m0"}[value]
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
