package gemm

import "moego/pkg/tensor"

// Multicast names the operand that a cluster of two blocks loads once for both.
type Multicast int

// The two tiles of a cluster lie side by side if they have A in common, and one above the other if they have B.
const (
	NoMulticast Multicast = iota
	MulticastA
	MulticastB
	MulticastEither // B where two whole tiles lie one above the other, and A elsewhere
)

const (
	blockBytes  = 128 // of each row along K, in one step of the main loop
	subtileRows = 64  // of one wgmma
	warpRows    = 16
)

// Tile is the part of the output that a block computes at a time, and how. kernels/gemm explains the fields.
type Tile struct {
	Rows, Columns int
	Stages        int  // at most: some formats leave room for fewer
	StageBlocks   int  // blocks along K in one stage, which are multiplied without waiting for each other
	StagedStore   bool // the output goes through shared memory and TMA
	Swapped       bool // B takes the tensor core's 64-row side
	Multicast     Multicast
	Blocks        int  // of the portable kernel, on one SM
	SplitsColumns bool // the two warpgroups split the columns, not the rows
}

// sides returns the tile's extent on the tensor core's 64-row side and on its other one.
func (t Tile) sides() (left, right int) {
	if t.Swapped {
		return t.Columns, t.Rows
	}
	return t.Rows, t.Columns
}

// width is the extent of a warpgroup's accumulators on the tensor core's other side.
func (t Tile) width() int {
	_, right := t.sides()
	if t.SplitsColumns {
		return right / 2
	}
	return right
}

// segments is the number of runs of columns that may each have a block scale of their own.
func (t Tile) segments() int { return t.Columns / min(scaleBlock, t.Columns&-t.Columns) }

func (t Tile) warpgroups() int {
	if t.SplitsColumns {
		return 2
	}
	left, _ := t.sides()
	return min(2, tensor.CeilDiv(left, subtileRows))
}

func (t Tile) clusterBlocks() int {
	if t.Multicast == NoMulticast {
		return 1
	}
	return 2
}

// unit is the part of the output that one cluster takes at a time.
func (t Tile) unit() (rows, columns int) {
	switch t.Multicast {
	case MulticastA, MulticastEither:
		return t.Rows, 2 * t.Columns
	case MulticastB:
		return 2 * t.Rows, t.Columns
	}
	return t.Rows, t.Columns
}
