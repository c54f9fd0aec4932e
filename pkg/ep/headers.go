package ep

// A header is what one rank tells another at the start of a call across islands: its signature, and then these words.
// kernels/internode/headers.cuh has their twins.
const (
	stampWord      = signatureFields + iota
	rowsWord       // the sender's tokens for the receiver
	islandRowsWord // its tokens for the receiver's island
	expertsWord    // from here on, its tokens for each of the receiver's experts
)

// The stamps.
const (
	absent     = iota
	checked        // the sender's host reads the headers before it queues the call's rows
	optimistic     // the transfer of the rows is already queued
	excludes   = 4 // added to one of the others: the sender has masked the receiver
)

func headerWords(ranks int) int { return expertsWord + MaxExperts/ranks }

// maxHeaderWords is enough for the headers that any rank sends and receives in one call.
const maxHeaderWords = 2 * (MaxRanks*expertsWord + MaxExperts)

// headers has those that a rank has sent, and then those that it has received.
type headers struct {
	words []int32
	ranks int
}

func (h headers) to(rank int) []int32 {
	return h.words[rank*headerWords(h.ranks):][:headerWords(h.ranks)]
}

func (h headers) from(rank int) []int32 { return h.to(h.ranks + rank) }

// agree records the first difference from this rank's signature, if there is one.
func (h headers) agree(record *faults) bool {
	return record.compare(signature(h.to(0)), h.ranks, func(rank, field int) int { return int(h.from(rank)[field]) })
}

// present counts the ranks whose headers have come.
func (h headers) present() int {
	return len(ranksWhere(func(rank int) bool { return rank < h.ranks && h.from(rank)[stampWord] != absent }))
}

// queued is the signature of the ranks that have optimistically queued a transfer, if any have.
func (h headers) queued() (signature, bool) {
	for rank := range h.ranks {
		if h.from(rank)[stampWord]&optimistic != 0 {
			return signature(h.from(rank)), true
		}
	}
	return signature{}, false
}

// totals is the rows that will arrive, and then each local expert's tokens.
func (h headers) totals(localExperts int) []int32 {
	totals := make([]int32, 1+localExperts)
	for rank := range h.ranks {
		totals[0] += h.from(rank)[rowsWord]
		for expert := range localExperts {
			totals[1+expert] += h.from(rank)[expertsWord+expert]
		}
	}
	return totals
}
