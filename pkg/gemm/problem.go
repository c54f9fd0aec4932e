// Package gemm checks, plans and runs FP8, FP4 and BF16 GEMMs, dense and grouped, on GPUs and on the CPU.
package gemm

import (
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

const (
	scaleBlock = 128       // the values along K, and the rows of a block of B, that share a scale
	maxSize    = 1 << 30   // of M, N and K, so that coordinates fit TMA's 32 bits with a tile to spare
	maxPitch   = 1<<32 - 1 // the most bytes between rows that are read in place
)

// Form says how a problem is grouped, and what its Layout holds. It is the twin of Form in forms.cuh.
type Form int32

// The forms. A is [M,K], B is [N,K] and D is [M,N]; those in brackets have a leading dimension of groups.
//
//python:export
const (
	Dense        Form = iota
	Masked            // [A B D] each group's number of rows
	Contiguous        // [B] each row's group, or -1
	Psum              // [B] each group's end row; the next starts at a multiple of Alignment
	Offsets           // [B] each group's first row, and then the last one's end
	KGrouped          // [D] each group's share of K
	KGroupedPsum      // [D] each group's end along K; the next starts at a multiple of Alignment
	// PackedKGrouped is KGrouped for operands that hold each group's own K-major matrix, one after another.
	PackedKGrouped
	Batched // [A B D] nothing: every group is a dense problem. Kernels know it as Dense
)

func (f Form) groupsAlongK() bool { return f >= KGrouped && f <= PackedKGrouped }

// HasLayout says whether the groups' extents are given by a Layout.
func (f Form) HasLayout() bool { return f != Dense && f != Batched }

// hasWholeRows says that every group has all the rows of D.
func (f Form) hasWholeRows() bool { return !f.HasLayout() || f.groupsAlongK() }

func (f Form) inKernels() Form {
	switch f {
	case Batched:
		return Dense
	case PackedKGrouped:
		return KGrouped
	}
	return f
}

// grouped says which tensors have a matrix for each group.
func (f Form) grouped() (a, b, d bool) {
	a = f == Masked || f == Batched
	return a, f != Dense && !f.groupsAlongK(), a || f.groupsAlongK()
}

// Recipe is the extent of one scale: rows of A, values along K for A, rows of B, values along K for B.
// The zero Recipe follows from the type of B's scales.
type Recipe [4]int

// The recipes.
var (
	BlockRecipe = Recipe{1, scaleBlock, scaleBlock, scaleBlock}
	RowRecipe   = Recipe{1, scaleBlock, 1, scaleBlock}
	MXRecipe    = Recipe{1, scaleBlock, 1, 32} // FP8 rows by weights that have an exponent for each 32 values
)

// Problem is D = C + Alpha * A * B^T.
type Problem struct {
	Form        Form
	Recipe      Recipe
	A, B        Operand
	C, D        tensor.View // C may be absent, or be D. Under Dense it may be one row, a bias
	DeviceAlpha tensor.View // optional: what the product is multiplied by, for all groups or for each
	Alpha       Alpha       // in place of DeviceAlpha
	Gating      Gating
	Signals     tensor.View // optional: see SignalGrid
	Sources     tensor.View // optional: see CanGather
	// Counter is optional, under Psum: the address on the GPU of a word that is 0, and that the GEMM may change. It keeps
	// large tiles in step: see kernels/gemm/claims.cuh.
	Counter uint64

	Layout     tensor.View // read on its own device only
	Alignment  int
	ZeroesGaps bool  // under Psum: the rows between a group's end and the next multiple become zeros
	RaggedK    bool  // see TakesRaggedK
	ExpectedM  int   // a hint of a group's rows; 0 for none, where the form allows that
	HostKSizes []int // the host's copy of the groups' shares of K
	// KnownCompact says that the caller has ruled out scales for the padding between groups: see scalesMayBePadded.
	KnownCompact bool
}

// Alpha is an optional factor of the product, which applies before the product is rounded.
type Alpha struct {
	On    bool
	Value float32
}

func (a Alpha) factor() float32 {
	if a.On {
		return a.Value
	}
	return 1
}

func (p *Problem) hasBias() bool { return p.Form == Dense && p.C.Dims == 2 && p.C.Size(-2) == 1 }

func (p *Problem) m() int { return p.D.Size(-2) }
func (p *Problem) n() int { return p.D.Size(-1) }
func (p *Problem) k() int { return p.B.kSize() }

func (p *Problem) bRows() int {
	if p.Gating.On {
		return 2 * p.n()
	}
	return p.n()
}

func (p *Problem) groups() int {
	if p.Form.groupsAlongK() {
		return p.D.Size(-3)
	}
	return p.B.Values.Size(-3)
}

// fp8 holds for FP4 too.
func (p *Problem) fp8() bool { return p.A.Scales.Present() }

func (p *Problem) recipe() Recipe {
	switch {
	case p.Recipe != Recipe{}:
		return p.Recipe
	case p.B.packed():
		return RowRecipe
	}
	return BlockRecipe
}

// offsetScaleRow is where the Offsets form starts the scales of a group that starts at this row.
func offsetScaleRow(row, group int) int { return (row + 31*group) / 32 * 32 }

// Format is what a kernel must know of a problem's types and strides.
type Format struct {
	FP8                 bool // or BF16
	AMNMajor, BMNMajor  bool
	APacked, BPacked    bool
	BRowScales          bool
	BWordPerBlock       bool // B's packed scales have a word for each block, and not for each four
	BShuffled           bool
	FP4                 bool // B is MXFP4, which is widened to FP8
	OutputBytes         int  // before any cast to FP8
	Gated, Interleaved  bool
	HasAlpha            bool
	Gathers, HasCounter bool
	RaggedK             bool
	GroupMaps           bool // each group has tensor maps of its own: see packed_k_grouped.go

	Portable bool // only then do the next three count, and of those above FP8, OutputBytes and Gated
	A, B     Encoding
	FP8MMA   bool // values are multiplied as they are, and not as FP16
}

func (p *Problem) format(device cuda.Properties) Format {
	if device.Arch != jit.Hopper || !p.suitsHopperKernel() {
		a, b := p.encoding(&p.A), p.encoding(&p.B)
		return Format{
			FP8: p.fp8(), OutputBytes: max(2, p.D.DType.Bytes()), Gated: p.Gating.On,
			Portable: true, A: a, B: b, FP8MMA: device.FP8MMA && a.Bits == 8 && b.Bits == 8,
		}
	}
	return Format{
		FP8: p.fp8(), AMNMajor: !p.A.Values.HasAlignedRows(), BMNMajor: !p.B.Values.HasAlignedRows(),
		APacked: p.A.packed(), BPacked: p.B.packed(), BRowScales: p.fp8() && p.recipe() != BlockRecipe,
		BWordPerBlock: p.hasWordPerBlock(), BShuffled: p.B.Shuffled, FP4: p.B.fp4(), Interleaved: p.Gating.Interleaving != NotInterleaved,
		OutputBytes: max(2, p.D.DType.Bytes()), Gated: p.Gating.On, HasAlpha: p.Alpha.On,
		GroupMaps: p.Form == PackedKGrouped, Gathers: p.Sources.Present(), HasCounter: p.Counter != 0, RaggedK: p.RaggedK,
	}
}

// blockK is the number of values along K in one block of 128 bytes.
func (f Format) blockK() int {
	if f.FP8 {
		return blockBytes
	}
	return blockBytes / 2
}

// bBlockBytes is the size of a block of a row of B.
func (f Format) bBlockBytes() int {
	if f.FP4 {
		return blockBytes / 2
	}
	return blockBytes
}
