package protocol

import (
	"slices"

	"moego/pkg/tensor"
)

// Messages is what a call through Slots moves between islands, and where that lies in its staging. messages.cuh
// describes their contents.
type Messages struct {
	Tokens     []int    // that each rank's messages have room for
	Rows       Transfer // a dispatch's go to the forwarders, and a combine's come from them
	Weights    Transfer // a combine of padded rows first sends these to the forwarders
	PartialsAt int      // after all that is transferred: those of the ranks that are IsStaged, laid out as return regions
	Bytes      int
}

// SkippedWeight is sent for a top-k slot that a combine leaves out. It is a NaN, and a weight that has these bits is sent
// as another.
const SkippedWeight = -1

// Message is what a dispatch through slots sends to a forwarder: expert ids, and then slots.
func (s Shape) Message(tokens, slotBytes int) (rowsAt, bytes int) {
	rowsAt = tensor.Align(8*tokens*s.TopK, LineBytes)
	return rowsAt, rowsAt + tokens*slotBytes
}

// MessagesOf lays out those of any rank's call, from its signature. Without each rank's tokens, they have the capacity.
func MessagesOf(signature Signature, m *Islands, tokens []int) Messages {
	operation, s, row, partials := signature.describe(len(m.Of))
	if tokens == nil {
		tokens = slices.Repeat([]int{s.Capacity}, s.Ranks)
	}
	l := Messages{Tokens: tokens}
	switch operation {
	case Barrier: // nobody reads it, but an optimistic call must transfer something
		l.Rows = l.place(m.outward(true, func(int) int { return tensor.VectorBytes }))
	case Dispatch:
		l.Rows = l.place(m.outward(true, func(source int) int {
			_, bytes := s.Message(tokens[source], dispatchSlotBytes(row, partials.Padded, s.TopK))
			return bytes
		}))
	default:
		tokenBytes := partials.MessageSlots(s) * partials.slotBytes(s)
		l.Rows = l.place(m.outward(partials.ByIsland, func(source int) int { return tokens[source] * tokenBytes }).Reversed())
	}
	if operation == Combine && partials.Padded {
		l.Weights = l.place(m.outward(false, func(int) int { return 4 * s.Capacity * s.TopK }))
	}
	l.PartialsAt = l.Bytes
	if operation == Combine && m.IsDirect {
		l.take(len(m.ForwardedRanks) * s.Capacity * partials.ReturnSlots(s) * partials.slotBytes(s))
	}
	return l
}

// Transfers lists those that the call makes, in their order.
func (l *Messages) Transfers() []Transfer {
	if l.Weights.Send == nil {
		return []Transfer{l.Rows}
	}
	return []Transfer{l.Weights, l.Rows}
}

func (l *Messages) take(bytes int) (at int) {
	at = l.Bytes
	l.Bytes += tensor.Align(bytes, LineBytes)
	return at
}

func (l *Messages) place(t Transfer) Transfer {
	t.SendAt, t.ReceiveAt = l.take(Total(t.Send)), l.take(Total(t.Receive))
	return t
}

// outward goes from each rank to its forwarders, given the size of a rank's message.
func (m *Islands) outward(includesOwn bool, bytesOf func(source int) int) Transfer {
	t := Transfer{Send: make([]int, len(m.Of)), Receive: make([]int, len(m.Of))}
	for _, forwarder := range m.OwnForwarders {
		t.Send[forwarder] = bytesOf(m.Rank)
	}
	for _, source := range m.ForwardedRanks {
		t.Receive[source] = bytesOf(source)
	}
	if !includesOwn {
		t.Send[m.Rank], t.Receive[m.Rank] = 0, 0
	}
	return t
}
