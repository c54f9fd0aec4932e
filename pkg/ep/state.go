package ep

import (
	"slices"
	"sync/atomic"
)

const maxBlocks = 256

// state is the twin of State in call.cuh. The CPU counts its calls where a GPU's first block does.
type state struct {
	broken          uint64
	calls           [maxBlocks]uint64
	ringsAreCurrent uint64
	notices         [MaxRanks]atomic.Uint32
}

// mask is the twin of Mask in call.cuh, where the functions below have theirs too.
type mask struct {
	masked     [MaxRanks]int32
	unmaskings uint32
}

// voidOrigin is announced for a handle whose dispatch failed, or left out ranks that may since have been unmasked.
// Peers whose own dispatch went well would otherwise wait for rows that this rank does not have.
const voidOrigin = 0xFFFF

func (m *mask) era() int32 { return int32(m.unmaskings%0x7FFF + 1) }

func (m *mask) originToStore(number uint64) int32 {
	if slices.Contains(m.masked[:], 1) {
		return m.era()<<16 | int32(number%voidOrigin)
	}
	return int32(number % voidOrigin)
}

func (m *mask) originToAnnounce(stored int32) int32 {
	if era := stored >> 16; era != 0 && era != m.era() {
		return voidOrigin
	}
	return int32(uint16(stored))
}
