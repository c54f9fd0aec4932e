package protocol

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
)

// HeaderWords is the length of one header.
func HeaderWords(ranks int) int { return ExpertsWord + MaxExperts/ranks }

// MaxHeaderWords is enough for the headers that any rank sends and receives in one call.
const MaxHeaderWords = 2 * (MaxRanks*ExpertsWord + MaxExperts)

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
