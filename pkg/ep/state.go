package ep

import "sync/atomic"

const maxBlocks = 256

// state is the start of each rank's memory. Zeroing it resets the buffer.
type state struct {
	broken uint64 // set by a wait that gave up
	// The completed calls. Each block has its own copy, so counting needs no sync across the grid. The CPU uses the first.
	calls           [maxBlocks]uint64
	ringsAreCurrent uint64                  // 0 in a new or zeroed buffer, whose rings may have marks from calls that it has forgotten
	generation      uint64                  // which reset this is, counted from 1; 0 until the first dispatch after it
	notices         [MaxRanks]atomic.Uint32 // the only part that peers write: see deadline.cuh
}

// mask has the ranks that low-latency calls leave out. It lies outside the memory that users zero.
type mask struct {
	masked     [MaxRanks]int32 `cuda:"u32"`
	unmaskings uint32
}
