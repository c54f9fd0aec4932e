package ep

import "sync/atomic"

const maxBlocks = 256

// state is the twin of State in call.cuh. The CPU counts its calls where a GPU's first block does.
type state struct {
	broken          uint64
	calls           [maxBlocks]uint64
	ringsAreCurrent uint64
	generation      uint64
	notices         [MaxRanks]atomic.Uint32
}

// mask is the twin of Mask in call.cuh.
type mask struct {
	masked     [MaxRanks]int32
	unmaskings uint32
}
