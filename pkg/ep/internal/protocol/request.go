package protocol

import "moego/pkg/tensor"

// Need is what a call has stopped for.
type Need int

// The needs.
//
//python:export
const (
	NeedsNothing   Need = iota // it has ended
	NeedsTime                  // it is waiting for a peer, and gives its client a chance to answer signals
	NeedsOutputs               // memory for Tensors, which its client keeps
	NeedsStaging               // memory for Tensors, on its stream and until it has ended. The first is for transfers
	NeedsTransfer              // an all-to-all on its stream
	NeedsReceiving             // it has sent, as it was asked to
	WasAbandoned               // its send was captured in a graph without its receive
)

// Request is what a call needs its client to do next. It is repeated until it has been Served, so it survives a client that
// is interrupted.
type Request struct {
	Need    Need
	Number  int            // differs from the last request's
	Tensors []*tensor.View // described, for the client to set their Data

	// It is within the first tensor of the latest staging.
	Transfer
	OfHeaders    bool  // within the headers' memory instead
	OnSideStream bool  // on the side stream instead, which also applies to staging
	Skip         []int // where each peer has a communicator of its own: those to leave out

	Served bool
}

// Transfer has the bytes that go to each rank and come from each. They lie in that order, with no gaps, from two offsets on.
type Transfer struct {
	Send, Receive     []int
	SendAt, ReceiveAt int
}

// Reversed is the way back.
func (t Transfer) Reversed() Transfer { return Transfer{t.Receive, t.Send, t.ReceiveAt, t.SendAt} }

// IsLast says that there is nothing to serve.
func (r *Request) IsLast() bool {
	return r.Need == NeedsNothing || r.Need == NeedsReceiving || r.Need == WasAbandoned
}
