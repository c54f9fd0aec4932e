package gemm

import (
	"fmt"
	"strings"

	"moego/pkg/jit"
	"moego/pkg/tensor"
)

const (
	maxSharedBytes  = 227 << 10
	halfSharedBytes = 113 << 10 // two such blocks fit an SM
)

// Kernel is everything that is compiled in. A problem's sizes are not.
type Kernel struct {
	Tile
	Format
	Form Form // not for the portable kernel, which computes them all
}

// KernelFor gives the tile as many of its stages as fit, and says whether it can compute the workload.
// Any M and N will do, and with multicast so will any number of tiles: see units.cuh.
func KernelFor(t Tile, w Workload) (k Kernel, legal bool) {
	if w.Portable {
		return portableKernelFor(t, w)
	}
	k = Kernel{t, w.Format, w.Form.inKernels()}
	k.Stages = min(t.Stages, maxSharedBytes/(k.operandBytes()*t.StageBlocks)) // were there only operands
	for k.Stages > 0 && k.sharedBytes() > maxSharedBytes {
		k.Stages--
	}
	// A last stage may reach past K, where TMA reads zeros, but not into the next group or a packed word's spare bytes.
	wholeStages := true
	switch {
	case w.Form.groupsAlongK():
		wholeStages = t.StageBlocks*k.blockK() <= scaleBlock
	case k.FP4: // whose main loop stops at K
	case k.APacked || k.BPacked && !k.BWordPerBlock:
		wholeStages = tensor.CeilDiv(w.K, scaleBlock)%t.StageBlocks == 0
	}
	wholeSquares := (!k.AMNMajor || t.Rows%subtileRows == 0) && (!k.BMNMajor || t.Columns%subtileRows == 0)
	loadsScales := !k.FP8 || k.BRowScales || t.segments() == 1 || k.readsScalesAhead()
	// Shuffled scales are found by permuting the bits of a row's number, for the tile and for the row within it.
	findsScales := !k.BShuffled || t.Columns&(t.Columns-1) == 0
	suitsFormat := k.FP4 == (t.Swapped && t.Columns > subtileRows) // FP4 has tiles of its own
	return k, k.Stages >= 3 && findsScales && suitsFormat && wholeStages && wholeSquares && loadsScales && w.Limits.SMs >= t.clusterBlocks() &&
		(!t.Swapped || k.OutputBytes == 2) && (!w.Signals || t.StagedStore && t.Rows >= leastSignalRows)
}

// operandBytes is the size of one block of a tile's A and B.
func (k Kernel) operandBytes() int { return k.Rows*blockBytes + k.Columns*k.bBlockBytes() }

// streams says that groups of so many rows have each byte of B read once, and in runs that are long enough to be
// evicted from L2 first: TMA fetches 256 bytes of a row at a time, so a single block would lose its other half. An FP4 stage
// has only 128, but measures no slower for it.
func (k Kernel) streams(form Form, rows int) bool {
	unitRows, _ := k.unit()
	return k.StageBlocks > 1 && rows <= unitRows && !k.BMNMajor && !form.groupsAlongK()
}

// mayHalve says that the kernel has the code to halve the tiles of a last wave: see kernels/gemm/units.cuh. Small tiles
// wait for B, and would be no quicker. With whole rows the planner knows the waves, and picks a tile that fills them.
func (k Kernel) mayHalve() bool {
	return !k.Form.hasWholeRows() && k.Rows > subtileRows && k.StageBlocks == 1
}

// claims says that clusters claim their units: see kernels/gemm/claims.cuh. Small tiles have no neighbours to keep up with.
func (k Kernel) claims() bool {
	return k.HasCounter && (k.StageBlocks == 1 || k.FP4 && k.Rows >= subtileRows)
}

// halvesLastWave is false for a GEMM with signals, since whoever waits for them counts whole tiles.
func (k Kernel) halvesLastWave(hasSignals bool) bool { return k.mayHalve() && !hasSignals }

func (k Kernel) threads() int { return (k.warpgroups() + 1) * 128 }

// storeColumns is the width of the boxes that TMA stores: the widest swizzle that divides the tile.
func (k Kernel) storeColumns() int { return min(128/k.OutputBytes, k.Columns&-k.Columns) }

// readsScalesAhead chooses between the two scale warps: see scales_ahead.cuh.
func (k Kernel) readsScalesAhead() bool {
	return k.FP8 && !k.BRowScales && k.Rows > subtileRows && k.StageBlocks == 1
}

// sharedBytes is the size of the kernel's Shared, which asserts that the two agree.
func (k Kernel) sharedBytes() int {
	if k.Portable {
		return k.portableSharedBytes()
	}
	const queueAndStaging, stageBarriers = 144, 16
	block := k.operandBytes()
	switch {
	case k.BRowScales:
		block += 4 * (k.Rows + k.Columns)
	case k.FP8:
		block += 4 * (k.Rows + tensor.Align(k.segments(), 4))
	}
	bytes := queueAndStaging + k.Stages*(k.StageBlocks*block+stageBarriers)
	if k.claims() {
		bytes += 32
	}
	switch {
	case k.pairsGates():
		bytes += 16*k.Rows + 32
	case k.FP4:
		bytes += k.Rows * k.Columns * k.OutputBytes
	case k.StagedStore || k.Gated:
		bytes += max(k.Rows, subtileRows) * k.Columns * k.OutputBytes
	}
	return tensor.Align(bytes, 1024)
}

// reservedBytes is the shared memory that a launch asks for.
func (k Kernel) reservedBytes(oneBlockPerSM bool) int {
	if oneBlockPerSM {
		return max(k.sharedBytes(), halfSharedBytes+2048)
	}
	return k.sharedBytes()
}

// Program is the kernel's source and constants.
func (k Kernel) Program() jit.Program {
	if k.Portable {
		return k.portableProgram()
	}
	constants := map[string]any{
		"TILE_ROWS": k.Rows, "TILE_COLUMNS": k.Columns, "STAGES": k.Stages, "STAGE_BLOCKS": k.StageBlocks,
		"WARPGROUPS": k.warpgroups(), "STAGED_STORE": k.StagedStore, "SWAPPED": k.Swapped,
		"MULTICAST": int(k.Multicast), "MULTICAST_EITHER": k.Multicast == MulticastEither,
		"SPLITS_COLUMNS": k.SplitsColumns, "SCALES_AHEAD": k.readsScalesAhead(), "GROUP_MAPS": k.groupMaps(),
		"FORM": int(k.Form), "MAY_HALVE": k.mayHalve(), "FP8": k.FP8, "A_MN_MAJOR": k.AMNMajor, "B_MN_MAJOR": k.BMNMajor, "A_PACKED": k.APacked, "B_PACKED": k.BPacked,
		"B_ROW_SCALES": k.BRowScales, "OUTPUT_BYTES": k.OutputBytes, "GATED": k.Gated, "HAS_ALPHA": k.HasAlpha,
		"FP4": k.FP4, "B_WORD_PER_BLOCK": k.BWordPerBlock, "B_SHUFFLED": k.BShuffled, "INTERLEAVED": k.Interleaved,
		"PAIRS_GATES": k.pairsGates(), "GATHERS": k.Gathers, "CLAIMS": k.claims(), "RAGGED_K": k.RaggedK,
		"SHARED_BYTES": k.sharedBytes(), "MAX_PREFETCHED_BYTES": maxPrefetchedBytes, "WGMMA_TRANSPOSES": `""`,
	}
	types := "k32.f32.e4m3.e4m3"
	if !k.FP8 {
		bit := map[bool]int{true: 1}
		types, constants["WGMMA_TRANSPOSES"] = "k16.f32.bf16.bf16", fmt.Sprintf(`", %d, %d"`, bit[k.AMNMajor], bit[k.BMNMajor])
	}
	otherOperands := 3
	if k.FP4 {
		otherOperands = 6
	}
	spellWgmma(constants, k.width(), otherOperands, types)
	structs := jit.Structs{"Params": params{}}
	if k.GroupMaps {
		structs["Params"] = groupMapsParams{}
	}
	return jit.Program{File: "gemm/hopper.cu", Constants: constants, Structs: structs}
}

// spellWgmma adds the macros for a wgmma of this width, whose accumulators follow the other operands of its asm statement.
func spellWgmma(constants map[string]any, width, otherOperands int, types string) {
	registers, operands := make([]string, width/2), make([]string, width/2)
	for i := range registers {
		registers[i], operands[i] = fmt.Sprintf("%%%d", otherOperands+i), fmt.Sprintf(`"+f"(sums[%d])`, i)
	}
	constants["WGMMA_SHAPE_AND_TYPES"] = fmt.Sprintf(`"m64n%d%s"`, width, types)
	constants["WGMMA_REGISTERS"] = `"` + strings.Join(registers, ", ") + `"`
	constants["WGMMA_OPERANDS(sums)"] = strings.Join(operands, ", ")
}
