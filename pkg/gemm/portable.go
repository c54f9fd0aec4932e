package gemm

import (
	"cmp"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/portable_gemm/config.cuh.
type (
	operandParams struct {
		values                          uint64 `cuda:"const u8*"`
		groupStride                     int
		scales                          uint64 `cuda:"const u32*"`
		scaleGroupStride                int
		scaleRowStride, scaleWordStride int
		shuffledStride                  int // if not 0, rows' scales are shuffled within each 128, and those lie so far apart
		pitch                           uint32
		scaleRows                       uint32 // that share one
	}

	portableParams struct {
		a, b                                operandParams `cuda:"Operand"`
		dData                               uint64        `cuda:"u8*"`
		dGroupStride, dRowStride            int           // in bytes
		layout                              uint64        `cuda:"const void*"`
		badLayout                           uint64        `cuda:"u64*"`
		signals                             uint64        `cuda:"int*"`         // optional: each finished tile adds 1 to that of its rows
		deviceAlpha                         uint64        `cuda:"const float*"` // optional: what each group's product is multiplied by
		dScales                             scales        // this and the next two are for a gated GEMM
		swiglu                              cpu.SwigluForm
		roundsScales                        bool
		accumulates, zeroesGaps             bool
		scalesMayBePadded                   bool // so a group along K is bad if padding would give it more scales
		form                                Form
		groups, m, n, k                     int32
		alignment, scaleBlocks, alphaStride int32
		alpha                               float32 // what the product is multiplied by if deviceAlpha is null
	}
)

// portableTiles rise in height. Stages and Blocks are the most that are of use: a GPU's shared memory may allow fewer.
var portableTiles = []Tile{
	{Rows: 32, Columns: 32, Stages: 6, Blocks: 3},
	{Rows: 32, Columns: 64, Stages: 6, Blocks: 3},
	{Rows: 32, Columns: 128, Stages: 4, Blocks: 2},
	{Rows: 64, Columns: 128, Stages: 4, Blocks: 2},
	{Rows: 128, Columns: 128, Stages: 4, Blocks: 1},
}

const reservedPerBlock = 1 << 10 // of an SM's shared memory, which has that much more than one block can get

// portableKernelFor fits a tile into the workload's shared memory: as many blocks as can have two stages, and then as
// many stages as those can have.
func portableKernelFor(t Tile, w Workload) (k Kernel, legal bool) {
	k = Kernel{Tile: t, Format: w.Format}
	fits := func(stages int) bool {
		trial := k
		trial.Stages = stages
		return k.Blocks*(trial.sharedBytes()+reservedPerBlock) <= w.SharedBytes+reservedPerBlock
	}
	// Two blocks to a stage halve the syncs. FP4 needs them for 128 bytes of each row, which memory delivers well.
	k.StageBlocks = cmp.Or(t.StageBlocks, 2)
	if !fits(2) && w.B.Bits > 4 {
		k.StageBlocks = 1
	}
	for k.Blocks > 1 && !fits(2) {
		k.Blocks--
	}
	if !fits(2) {
		k.StageBlocks = 1
	}
	for k.Stages > 2 && !fits(k.Stages) {
		k.Stages--
	}
	return k, k.Blocks > 0 && fits(k.Stages) && (!w.Gated || t.Columns == scaleBlock) && (!w.Signals || t.Rows >= leastSignalRows)
}

// choosePortable takes the lowest tile that holds a group somewhat above the likely one, and a narrow one only where
// wider ones would leave SMs idle.
func choosePortable(w Workload, rows int) (best Kernel) {
	for _, tile := range w.Tiles() {
		kernel, legal := portableKernelFor(tile, w)
		wideUnits := w.Groups * tensor.CeilDiv(rows, tile.Rows) * tensor.CeilDiv(w.N, scaleBlock)
		if !legal || tile.Columns < scaleBlock && wideUnits*scaleBlock/tile.Columns > 2*w.Limits.SMs {
			continue
		}
		wanted := rows
		if w.Form.HasLayout() && !w.Form.groupsAlongK() {
			wanted += rows / 4
		}
		if wanted <= tile.Rows || rows > tile.Rows && wideUnits <= w.Limits.SMs {
			return kernel
		}
		best = kernel
	}
	return best
}

func (k Kernel) warpsDown() int { return tensor.CeilDiv(k.Rows, 64) }

// stageBytes is the size of one operand's Stage.
func (k Kernel) stageBytes(e Encoding, rows int) int {
	blockK, words, scaleRows := scaleBlock, scaleBlock/int(e.ScaleK), rows
	if e.Scales != FloatScales {
		words = tensor.CeilDiv(words, 4)
	}
	if e.Uniform || !k.FP8 {
		scaleRows = 1
	}
	if !k.FP8 {
		blockK /= 2
	}
	return rows*tensor.Align(k.StageBlocks*blockK*int(e.Bits)/8, blockBytes) + tensor.Align(4*k.StageBlocks*words*scaleRows, blockBytes)
}

func (k Kernel) portableSharedBytes() int {
	return k.Stages*(k.stageBytes(k.A, k.Rows)+k.stageBytes(k.B, k.Columns)) + 16*k.Rows
}

func (k Kernel) portableProgram() jit.Program {
	return jit.Program{File: "portable_gemm/gemm.cu", Portable: true, Constants: map[string]any{
		"TILE_ROWS": k.Rows, "TILE_COLUMNS": k.Columns, "STAGES": k.Stages, "STAGE_BLOCKS": k.StageBlocks,
		"WARPS_DOWN": k.warpsDown(), "BLOCKS_PER_SM": k.Blocks, "OUTPUT_BYTES": k.OutputBytes, "GATED": k.Gated,
		"A_BITS": k.A.Bits, "A_SCALE_K": k.A.ScaleK, "A_SCALES": k.A.Scales, "B_BITS": k.B.Bits, "B_SCALE_K": k.B.ScaleK, "B_SCALES": k.B.Scales,
		"B_UNIFORM": k.B.Uniform, "FP8_MMA": k.FP8MMA, "SHARED_BYTES": k.sharedBytes(),
	}, Structs: jit.Structs{"Params": portableParams{}}}
}

func (p *Problem) operandParams(o *Operand) operandParams {
	v, s, element := &o.Values, &o.Scales, o.Values.DType.Bytes()
	rows, _ := p.extent(o)
	return operandParams{
		values: v.Address(), groupStride: v.Stride(-3) * element, scales: s.Address(),
		scaleGroupStride: s.Stride(-3), scaleRowStride: s.Stride(-2), scaleWordStride: s.Stride(-1),
		shuffledStride: o.shuffledStride(), pitch: uint32(v.Stride(-2) * element), scaleRows: uint32(rows),
	}
}

func (j gpuJob) launchPortable(p *Problem, options *Options) error {
	arguments := portableParams{
		a: p.operandParams(&p.A), b: p.operandParams(&p.B),
		dData: p.D.Address(), dGroupStride: p.D.Stride(-3) * p.D.DType.Bytes(), dRowStride: p.D.Stride(-2) * p.D.DType.Bytes(),
		layout: p.Layout.Address(), badLayout: j.faults.Address(p.layoutFault()), signals: p.Signals.Address(), deviceAlpha: p.DeviceAlpha.Address(),
		dScales: scalesOf(&p.Gating.Scales), swiglu: p.Gating.Swiglu.Form(), roundsScales: p.Gating.RoundsScales,
		accumulates: p.accumulates(), zeroesGaps: p.ZeroesGaps, form: p.Form.inKernels(),
		groups: int32(p.groups()), m: int32(p.m()), n: int32(p.n()), k: int32(p.k()),
		alignment: int32(p.Alignment), scaleBlocks: int32(p.scaleBlocks()), alphaStride: int32(p.alphaStride()),
		scalesMayBePadded: p.scalesMayBePadded(), alpha: p.Alpha.factor(),
	}
	// More blocks than SMs would spread over all of them, so a limit on SMs leaves one block for each.
	blocks := j.sms
	if j.sms == j.device.SMs {
		blocks *= j.Blocks
	}
	return j.device.Do(func() error {
		return j.loaded.Launch(cuda.Launch{
			Blocks: min(j.units(p), blocks), Threads: 128 * j.warpsDown(), SharedBytes: j.sharedBytes(),
			Dependent: options.Dependent, Stream: options.Stream,
		}, unsafe.Pointer(&arguments))
	})
}
