package protocol

import "sync/atomic"

// MaxBlocks is the most that a kernel of the exchange has.
const MaxBlocks = 256

// State is the start of each rank's memory. Zeroing it resets the buffer.
type State struct {
	Broken uint64 // set by a wait that gave up
	// The completed calls. Each block has its own copy, so counting needs no sync across the grid. The CPU uses the first.
	Calls           [MaxBlocks]uint64
	RingsAreCurrent uint64                  // 0 in a new or zeroed buffer, whose rings may have marks from calls that it has forgotten
	Generation      uint64                  // which reset this is, counted from 1; 0 until the first dispatch after it
	Notices         [MaxRanks]atomic.Uint32 // the only part that peers write: see deadline.cuh
}

// Mask has the ranks that calls leave out. It lies outside the memory that users zero.
type Mask struct {
	Masked     [MaxRanks]int32 `cuda:"u32"`
	Unmaskings uint32
}
