package ep

import "moego/pkg/ep/internal/protocol"

// Arrays places those of a handle's record that users may read, in words.
type Arrays = protocol.Arrays[protocol.Span]

// DescribeHandle takes the sizes of a dispatch through slots, and sets its worst case unless it has been counted. It
// needs no buffer, which a handle may outlive.
func DescribeHandle(h *Handle, ranks int, padded bool) Arrays {
	s := protocol.Shape{Ranks: ranks, Capacity: h.Capacity, Experts: h.Experts, Tokens: h.Tokens, TopK: h.TopK}
	if !h.Counted {
		h.AssumeWorstCase(s)
	}
	arrays, _ := protocol.Record(s, padded, h.Counted, 0)
	return arrays
}
