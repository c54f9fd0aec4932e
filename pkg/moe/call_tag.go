package moe

import (
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// CallTagBits is how many of a tag's low bits the ranks compare. The sum of all theirs then fits in an int32.
//
//python:export
const CallTagBits = 22

const callTagMask = 1<<CallTagBits - 1

// CallTag names the forward pass that has kept something. A rank keeps rows for its peers' tokens, so those are of use only
// if all the ranks differentiate that same pass. The tags repeat after 65,536 of the buffer's calls.
type CallTag struct {
	Value   int         // from LastCallTag
	Entries tensor.View // optional: int32, with the Value's low bits for each expert of all the ranks
}

// LastCallTag is the Value for the eager forward pass that a buffer has just made. Its low bits are the same on all ranks.
// Above them is the buffer's generation, since a reset numbers the calls afresh.
func LastCallTag(buffer *ep.Buffer) (int, error) {
	number, generation, err := buffer.LastCounted()
	return generation<<CallTagBits | scramble(number), err
}

// scramble keeps the tags of neighbouring calls from adding up to a multiple of one of them. Each of its steps can be
// undone, so no two numbers have the same result.
func scramble(number uint16) int {
	value := int(number)
	for _, odd := range [...]int{0x2c1b3d, 0x297a2d, 0x1b8735} {
		value = (value + 1) * odd & callTagMask
		value ^= value >> (CallTagBits / 2)
	}
	return value
}

// isCurrent follows a dispatch that has waited for its counts, which would have begun any new generation.
func (t *CallTag) isCurrent(buffer *ep.Buffer) bool {
	_, generation, err := buffer.LastCounted()
	return err == nil && t.Entries.Present() && t.Value>>CallTagBits == generation
}

// sendGradients dispatches the gradients to the ranks that got their tokens. It drops what is Kept unless every rank has
// this one's CallTag. To find that out, it sends the tag in place of the experts' counts: a dispatch adds those up over the
// ranks for its caller, and does not use them itself.
func (s *steps) sendGradients(b *Backward, ofTokens *ep.Call, room int) {
	c := &ep.Call{
		Operation: ep.Dispatch, Flow: ep.Rings, In: ep.Rows{Values: b.Gradient}, InRank: ofTokens.InRank, ExpertCounts: ofTokens.ExpertCounts,
		Room: s.Buffer.Ranks * room, WaitsForCounts: !s.Captured, SMs: s.RingSMs, Stream: s.Stream,
	}
	hasTag := !s.Captured && b.CallTag.isCurrent(s.Buffer)
	if hasTag {
		c.ExpertCounts = b.CallTag.Entries
	}
	b.Gradient = s.call(c).Values
	if s.err != nil || !hasTag || c.Totals[1] != s.Buffer.Ranks*(b.CallTag.Value&callTagMask) {
		b.Kept = tensor.View{}
	}
}
