package moe

import (
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// unknownCallTag is sent by a rank that cannot say which forward pass it differentiates.
const unknownCallTag = ep.MaxTag

// callTag is how many of the buffer's calls ago a forward pass was. A forwardCall of 0 is unknown.
func callTag(forwardCall, lastCall int) int {
	if age := lastCall - forwardCall; forwardCall != 0 && age > 0 {
		return min(age, unknownCallTag)
	}
	return unknownCallTag
}

// sendGradients dispatches the gradients to the ranks that got their tokens. A rank keeps rows for its peers' tokens, so
// it drops what is Kept unless all the ranks differentiate the same forward pass.
func (s *steps) sendGradients(b *Backward, ofTokens *ep.Call, room int) {
	c := &ep.Call{
		Operation: ep.Dispatch, Flow: ep.Rings, In: ep.Rows{Values: b.Gradient}, InRank: ofTokens.InRank, ExpertCounts: ofTokens.ExpertCounts,
		Tag: unknownCallTag, Room: s.Buffer.Ranks * room, WaitsForCounts: !s.Captured, SMs: s.RingSMs, Stream: s.Stream,
	}
	if lastCall, err := s.Buffer.LastCounted(); err == nil && !s.Captured {
		c.Tag = callTag(b.ForwardCall, lastCall)
	}
	b.Gradient = s.call(c).Values
	if !c.TagsAgree || c.Tag == unknownCallTag {
		b.Kept = tensor.View{}
	}
}
