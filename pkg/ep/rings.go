package ep

import "moego/pkg/tensor"

// The limits of normal mode. Its signals carry 24-bit values.
const (
	MaxTokens   = 1<<23 - 1
	MaxRowBytes = 1 << 19
)

const (
	maxRingDepth   = 512 // enough to keep every warp busy; a deeper ring would only fall out of L2
	ringCountBytes = (MaxRanks + MaxExperts) * signalBytes
)

// ringLayout has offsets from the start of a rank's memory. rings.cuh describes the rings.
type ringLayout struct {
	countsAt, filledAt, freedAt, slotsAt, slotBytes int
	depth                                           int
}

// ringSignalBytes does not depend on the call, so a row of one call can never pass for a signal of another.
func ringSignalBytes(ranks int) int { return ringCountBytes + 2*ranks*maxRingDepth*signalBytes }

// ringsIn lays the rings out in some bytes from an offset on. A depth of 0 means that they do not fit.
func ringsIn(offset, bytes, ranks, rowBytes, words int) ringLayout {
	l := ringLayout{countsAt: offset, filledAt: offset + ringCountBytes, slotsAt: offset + ringSignalBytes(ranks)}
	l.freedAt = l.filledAt + ranks*maxRingDepth*signalBytes
	l.slotBytes = tensor.Align(rowBytes+4*words, alignment)
	l.depth = min(maxRingDepth, max(0, bytes-ringSignalBytes(ranks))/ranks/l.slotBytes)
	return l
}
