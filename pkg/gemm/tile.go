package gemm

import (
	"fmt"
	"strings"
	"unsafe"

	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// Multicast names the operand that a cluster of two blocks loads once for both.
type Multicast int

// The two tiles of a cluster lie side by side if they have A in common, and one above the other if they have B.
const (
	NoMulticast Multicast = iota
	MulticastA
	MulticastB
)

const (
	slabRows        = 64 // of one wgmma
	warpgroupWidth  = 128
	halfSharedBytes = 113 << 10 // two such blocks fit an SM
	sharedAlignment = 1024
)

// Tile is everything that is compiled into a Hopper kernel. The problem's sizes and form are not.
type Tile struct {
	Rows, Columns int
	Stages        int
	StageBlocks   int  // scale blocks along K in one stage, which are multiplied without waiting for each other
	StagedStore   bool // the output goes through shared memory and TMA
	Multicast     Multicast
}

func (t Tile) warpgroups() int {
	if t.Rows == 3*slabRows {
		return 3
	}
	return min(2, tensor.CeilDiv(t.Rows, slabRows))
}

func (t Tile) threads() int { return (t.warpgroups() + 1) * warpgroupWidth }

func (t Tile) clusterBlocks() int {
	if t.Multicast == NoMulticast {
		return 1
	}
	return 2
}

// unit is the part of the output that one cluster takes at a time.
func (t Tile) unit() (rows, columns int) {
	switch t.Multicast {
	case MulticastA:
		return t.Rows, 2 * t.Columns
	case MulticastB:
		return 2 * t.Rows, t.Columns
	}
	return t.Rows, t.Columns
}

// storeColumns is the width of the boxes that TMA stores: the widest swizzle that divides the tile.
func (t Tile) storeColumns() int { return min(64, t.Columns&-t.Columns) }

// sharedBytes is the size of the kernel's Shared, which asserts that the two agree.
func (t Tile) sharedBytes() int {
	const announcedTile, barriers = 16, 16
	block := (t.Rows+t.Columns)*scaleBlock + 4*(t.Rows+2)
	bytes := t.Stages * (t.StageBlocks*block + announcedTile + barriers)
	if t.StagedStore {
		bytes += 2 * max(t.Rows, slabRows) * t.Columns
	}
	return tensor.Align(bytes, sharedAlignment)
}

// fits says whether the tile can compute a problem of this depth on this many SMs. Any M and N will do.
func (t Tile) fits(k, sms int) bool {
	return tensor.CeilDiv(k, scaleBlock)%t.StageBlocks == 0 && sms >= t.clusterBlocks()
}

// Program is the tile's kernel.
func (t Tile) Program() jit.Program {
	registers, operands := make([]string, t.Columns/2), make([]string, t.Columns/2)
	for i := range registers {
		registers[i], operands[i] = fmt.Sprintf("%%%d", i+3), fmt.Sprintf(`"+f"(sums[%d])`, i)
	}
	return jit.Program{File: "gemm/hopper.cu", Constants: map[string]any{
		"TILE_ROWS": t.Rows, "TILE_COLUMNS": t.Columns, "STAGES": t.Stages, "STAGE_BLOCKS": t.StageBlocks,
		"WARPGROUPS": t.warpgroups(), "STAGED_STORE": t.StagedStore, "MULTICAST": int(t.Multicast),
		"SHARED_BYTES": t.sharedBytes(), "PARAMS_BYTES": unsafe.Sizeof(params{}),
		"WGMMA_REGISTERS":      `"` + strings.Join(registers, ", ") + `"`,
		"WGMMA_OPERANDS(sums)": strings.Join(operands, ", "),
	}}
}
