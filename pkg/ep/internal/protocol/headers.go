package protocol

import (
	"slices"
	"sync/atomic"
)

// A header is what one rank tells another at the start of a call across islands: its signature, and then these words.
// headers.cuh has their twins.
const (
	StampWord      = SignatureFields + iota
	RowsWord       // the sender's tokens for the receiver
	IslandRowsWord // its tokens for the receiver's island
	ExpertsWord    // from here on, its tokens for each of the receiver's experts
)

// The stamps.
const (
	Absent     = iota
	Checked        // the sender's host reads the headers before it queues the call's rows
	Optimistic     // the transfer of the rows is already queued
	Excludes   = 4 // added to one of the others: the sender has masked the receiver
	FitsTokens = 8 // likewise: its messages will have room only for the tokens that there are, if all ranks say so

	// StampNumberShift places the low bits of the call's number, which local peers must agree on.
	StampNumberShift = 8
)

// HeaderWords is the length of one header.
func HeaderWords(ranks int) int { return ExpertsWord + MaxExperts/ranks }

// Watch is what a thread of the host needs to give transfers their deadline. For a GPU it lies in mapped host memory.
type Watch struct {
	TransferIDs [MaxRanks]atomic.Uint64 // of each communicator: differs for each transfer, and is 0 between them
	Dropped     [MaxRanks]atomic.Uint64 // set by the host before it aborts the communicator to one peer
	Aborted     atomic.Uint64           // set by the host before it aborts all the transfers
	Mismatched  atomic.Uint64           // ranks have optimistically queued transfers that do not match
	Ticket      atomic.Uint64           // of the launch that wrote the headers
	CallNumber  atomic.Uint64           // of that launch's call
	Headers     [2 * (MaxRanks*ExpertsWord + MaxExperts)]int32
}

// UnevenBit is set in the id of a transfer of rows for the rings, which ranks may end any time apart.
const UnevenBit = 2

// IsDropped says that the communicator to a peer has been given up.
func (w *Watch) IsDropped(rank int) bool { return w.Dropped[rank].Load() != 0 }

// CopyHeaders returns those of the last call that was checked or mismatched.
func (w *Watch) CopyHeaders(ranks int) Headers {
	return Headers{slices.Clone(w.Headers[:2*ranks*HeaderWords(ranks)]), ranks}
}

// Headers has those that a rank has sent, and then those that it has received.
type Headers struct {
	Words []int32
	Ranks int
}

// To is this rank's header for a rank.
func (h Headers) To(rank int) []int32 {
	return h.Words[rank*HeaderWords(h.Ranks):][:HeaderWords(h.Ranks)]
}

// From is a rank's header for this one.
func (h Headers) From(rank int) []int32 { return h.To(h.Ranks + rank) }

// Agree records the first difference from this rank's signature, if there is one.
func (h Headers) Agree(record *Faults) bool {
	return record.Compare(Signature(h.To(0)), h.Ranks, func(rank, field int) int { return int(h.From(rank)[field]) })
}

// Present counts the ranks whose headers have come.
func (h Headers) Present() int {
	return len(RanksWhere(func(rank int) bool { return rank < h.Ranks && h.From(rank)[StampWord] != Absent }))
}

// Tokens has each rank's.
func (h Headers) Tokens() []int {
	tokens := make([]int, h.Ranks)
	for rank := range tokens {
		tokens[rank] = int(h.From(rank)[TokensField])
		if Kind(h.From(rank)[kindField]).throughRings() {
			tokens[rank] >>= 1 // past BadExpertBit
		}
	}
	return tokens
}

// AllFitTokens says that every rank's stamp has FitsTokens.
func (h Headers) AllFitTokens() bool {
	return RanksWhere(func(rank int) bool { return rank < h.Ranks && h.From(rank)[StampWord]&FitsTokens == 0 }) == nil
}

// AllHaveTag says that every rank has sent this tag in place of its counts.
func (h Headers) AllHaveTag(tag int) bool {
	return RanksWhere(func(rank int) bool { return rank < h.Ranks && int(h.From(rank)[ExpertsWord]) != tag }) == nil
}

// Queued is the signature of the ranks that have optimistically queued a transfer, if any have.
func (h Headers) Queued() (Signature, bool) {
	for rank := range h.Ranks {
		if h.From(rank)[StampWord]&Optimistic != 0 {
			return Signature(h.From(rank)), true
		}
	}
	return Signature{}, false
}

// Totals is the rows that will arrive, and then each local expert's tokens.
func (h Headers) Totals(localExperts int) []int32 {
	totals := make([]int32, 1+localExperts)
	for rank := range h.Ranks {
		totals[0] += h.From(rank)[RowsWord]
		for expert := range localExperts {
			totals[1+expert] += h.From(rank)[ExpertsWord+expert]
		}
	}
	return totals
}
