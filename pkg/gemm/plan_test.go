package gemm

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

var (
	decode = Format{FP8: true, OutputBytes: 2}
	hopper = Limits{SMs: 132}

	// Every tile meets each of its list's options at least once.
	formats = []Format{
		decode,
		{FP8: true, APacked: true, OutputBytes: 4},
		{FP8: true, BRowScales: true, OutputBytes: 4},
		{FP8: true, BRowScales: true, APacked: true, BPacked: true, OutputBytes: 2},
		{OutputBytes: 2},
		{AMNMajor: true, BMNMajor: true, OutputBytes: 4},
		{FP8: true, Gated: true, OutputBytes: 2},
		{Gated: true, OutputBytes: 2},
		{FP8: true, BRowScales: true, GroupMaps: true, OutputBytes: 4},
		{FP8: true, Gated: true, Gathers: true, HasCounter: true, OutputBytes: 2},
		{FP8: true, Gated: true, HasCounter: true, OutputBytes: 2},
		{FP8: true, HasCounter: true, OutputBytes: 2},
		{Gated: true, Gathers: true, HasCounter: true, OutputBytes: 2},
		{HasCounter: true, OutputBytes: 2},
		mxfp4(Format{}),
		mxfp4(Format{APacked: true}),
		mxfp4(Format{Gated: true, HasCounter: true}),
		mxfp4(Format{Gated: true, Gathers: true, HasCounter: true, Interleaved: true, BShuffled: true}),
		mxfp4(Format{HasCounter: true, BShuffled: true}),
		{FP8: true, Gated: true, Gathers: true, HasCounter: true, Interleaved: true, OutputBytes: 2},
		{FP8: true, Gated: true, HasCounter: true, Interleaved: true, OutputBytes: 2},
		{Gated: true, HasCounter: true, Interleaved: true, OutputBytes: 2},
		{FP8: true, BRowScales: true, BPacked: true, BWordPerBlock: true, BShuffled: true, HasCounter: true, OutputBytes: 2},
		{BMNMajor: true, HasCounter: true, OutputBytes: 2},
		{AMNMajor: true, BMNMajor: true, RaggedK: true, OutputBytes: 2},
	}
)

func mxfp4(f Format) Format {
	f.FP4, f.FP8, f.BRowScales, f.BPacked, f.BWordPerBlock, f.OutputBytes = true, true, true, true, true, 2
	return f
}

// usualForms are those in which engines run a format. Tiles take the other forms in turn.
func usualForms(format Format) []Form {
	switch {
	case format == decode:
		return []Form{Dense, Masked, Contiguous, Psum, Offsets}
	case format.GroupMaps:
		return []Form{PackedKGrouped}
	case format.HasCounter:
		return []Form{Psum}
	case format.Gated:
		return []Form{Masked, Psum}
	case format.RaggedK:
		return []Form{KGroupedPsum}
	case format.AMNMajor:
		return []Form{KGrouped}
	}
	return []Form{Dense}
}

func TestEveryTileCompilesCleanly(t *testing.T) {
	for _, format := range formats {
		for i, tile := range format.Tiles() {
			forms := usualForms(format)
			if other := Masked + Form(i)%KGroupedPsum; forms[0] == Dense && !slices.Contains(forms, other) {
				forms = append(forms, other)
			}
			for _, form := range forms {
				if kernel, legal := KernelFor(tile, Workload{Form: form, Format: format, K: 512, Limits: hopper}); legal {
					t.Run(fmt.Sprint(kernel), func(t *testing.T) {
						t.Parallel()
						jittest.CompilesCleanly(t, kernel.Program())
					})
				}
			}
		}
	}
}

// The largest tiles have the fewest registers to spare.
func TestAlphaCompilesCleanly(t *testing.T) {
	for _, format := range []Format{decode, {OutputBytes: 2}} {
		format.HasAlpha = true
		tiles := format.Tiles()
		kernel, legal := KernelFor(tiles[len(tiles)-1], Workload{Format: format, K: 512, Limits: hopper})
		require.True(t, legal)
		jittest.CompilesCleanly(t, kernel.Program())
	}
}

func randomWorkload(draw *rand.Rand) (w Workload, rows int) {
	size := func(bits int) int { return 1 + draw.IntN(1<<draw.IntN(bits+1)) }
	w = Workload{
		Form: Form(draw.IntN(int(PackedKGrouped) + 1)), Format: formats[draw.IntN(len(formats))],
		Groups: size(9), N: 8 * size(14), K: size(16),
		Limits: Limits{SMs: 1 + draw.IntN(132), RowMultiple: size(3) - 1, ColumnMultiple: size(9) - 1},
	}
	if w.FP4 && w.Form.groupsAlongK() { // which a problem's check refuses
		w.Form = Masked
	}
	w.MayHaveSpareRows = w.Form == Psum && draw.IntN(2) == 0
	if w.Form == Contiguous {
		w.PaddedTo = 64 * draw.IntN(5)
	}
	return w, size(16)
}

func TestEveryPlanIsLegalAndEveryTileIsPlanned(t *testing.T) {
	draw, planned := rand.New(rand.NewPCG(1, 2)), map[Format]map[Tile]bool{}
	for range 60000 {
		w, rows := randomWorkload(draw)
		k := plan(w, rows)
		require.Equal(t, choose(w, rows), k)
		require.Equal(t, w.Format, k.Format, "no kernel for %+v", w)
		require.LessOrEqual(t, k.sharedBytes(), 232448)
		require.LessOrEqual(t, k.clusterBlocks(), w.Limits.SMs)
		require.Zero(t, k.Rows%k.aBoxRows(&Problem{Form: Masked, ExpectedM: rows, D: tensor.View{Dims: 2, Shape: [6]int{1 << 20}}}))
		if w.Form.groupsAlongK() {
			require.Zero(t, scaleBlock%(k.StageBlocks*k.blockK()), "a stage would straddle groups along K")
		}
		if planned[w.Format] == nil {
			planned[w.Format] = map[Tile]bool{}
		}
		k.Stages = 0
		planned[w.Format][k.Tile] = true
	}
	for _, format := range []Format{formats[0], formats[2], formats[4], formats[6], formats[7], formats[9], formats[12], formats[14], formats[17]} {
		for _, tile := range format.Tiles() {
			tile.Stages = 0
			assert.True(t, planned[format][tile], "%+v is never chosen for %+v", tile, format)
		}
	}
}

func TestAGridHasWholeClustersAndFitsItsSMs(t *testing.T) {
	draw := rand.New(rand.NewPCG(7, 8))
	for _, tile := range decode.Tiles() {
		for range 30 {
			problem := Problem{Form: Masked, D: tensor.View{Dims: 3, Shape: [6]int{1 + draw.IntN(4), 1 + draw.IntN(700), 8 * (1 + draw.IntN(150))}}}
			job := gpuJob{Kernel: Kernel{tile, decode, Masked}, sms: 2 + draw.IntN(131)}
			blocks := job.blocks(&problem)
			require.Positive(t, blocks)
			require.LessOrEqual(t, blocks, job.sms)
			require.Zero(t, blocks%tile.clusterBlocks())
		}
	}
}

func TestAGridHasBlocksForTheLowerHalvesOfASingleWave(t *testing.T) {
	blocks := func(form Form) int {
		job := gpuJob{Kernel: Kernel{Tile{Rows: 128, Columns: 128, StageBlocks: 1}, decode, form}, sms: 132}
		return job.blocks(&Problem{Form: form, D: tensor.View{Dims: 3, Shape: [6]int{1, 512, 1024}}})
	}
	assert.Equal(t, 64, blocks(Masked))
	assert.Equal(t, 32, blocks(Dense))
}

// Engines warm up with every M. A kernel takes about a second to compile, and the whole sweep may take 20.
func TestASweepOfMCompilesFewKernels(t *testing.T) {
	for _, format := range formats {
		for _, weight := range [][2]int{{2112, 7168}, {4096, 7168}, {7168, 2048}, {576, 7168}} {
			kernels := map[Kernel]bool{}
			for m := 1; m <= 16384; m += 1 + m/256 {
				kernels[plan(Workload{Format: format, Groups: 1, N: weight[0], K: weight[1], Limits: hopper}, m)] = true
			}
			assert.LessOrEqual(t, len(kernels), 15, "%+v with N and K of %v", format, weight)
		}
	}
}

func TestPlansFollowTheProblem(t *testing.T) {
	w := Workload{Format: decode, Groups: 1, N: 2048, K: 8192, Limits: hopper}
	assert.LessOrEqual(t, plan(w, 1).Columns, 32, "one row needs narrow tiles to occupy the SMs")
	assert.GreaterOrEqual(t, plan(w, 8192).Rows*plan(w, 8192).Columns, 128*160)
	w.Limits.ColumnMultiple = 128
	assert.Equal(t, 128, plan(w, 1).Columns)
	assert.True(t, plan(Workload{Form: Offsets, Format: decode, Groups: 16, N: 4096, K: 7168, Limits: hopper}, 4).Swapped)
}

func TestAPlanWithoutAHintSuitsASparseAllocationToo(t *testing.T) {
	w := Workload{Form: Psum, Format: decode, Groups: 32, N: 4096, K: 7168, Limits: hopper}
	assert.Equal(t, 256, plan(w, 192).Rows)
	w.MayHaveSpareRows = true
	assert.Equal(t, 128, plan(w, 192).Rows)
	w.Limits.RowMultiple = 256
	assert.Equal(t, 256, plan(w, 192).Rows, "the user's limit still holds")
}

func TestPaddedRowsGiveTheNumberOfRowTiles(t *testing.T) {
	const groups, rowTiles = 8, 45
	w := Workload{Form: Contiguous, Groups: groups, PaddedTo: 128}
	g := likelyGrouping(Tile{Rows: 128, Columns: 128}, w, rowTiles*128/groups-64)
	assert.InDelta(t, rowTiles, groups*g.rowUnits, 1e-9)
	assert.Zero(t, g.rowUnitsDeviation)

	taller := likelyGrouping(Tile{Rows: 256, Columns: 128}, w, rowTiles*128/groups-64)
	assert.Positive(t, taller.rowUnitsDeviation, "how many groups have an odd number of tiles is unknown")
}

func TestLowTilesHaveABoxOfTheirOwn(t *testing.T) {
	lowBoxRows := func(form Form, m int) int {
		kernel := Kernel{Tile{Rows: 128, StageBlocks: 1}, decode, form}
		return kernel.aLowBoxRows(&Problem{Form: form, ExpectedM: m, D: tensor.View{Dims: 2, Shape: [6]int{m, 64}}})
	}
	assert.Equal(t, 44, lowBoxRows(Dense, 300))
	assert.Equal(t, noLowBox, lowBoxRows(Dense, 256))
	assert.Equal(t, noLowBox, lowBoxRows(Dense, 100), "the only box is as low already")
	assert.Equal(t, 64, lowBoxRows(Masked, 1000), "for a halved tile")
	assert.Equal(t, noLowBox, lowBoxRows(Masked, 300), "small groups are loaded by halves already")
}

func TestOnlyALastWaveThatIsAtMostHalfFullIsHalved(t *testing.T) {
	kernel := Kernel{Tile{Rows: 256, Columns: 128, Stages: 3, StageBlocks: 1}, decode, Masked}
	shareOfWholeTime := func(columnTiles int) float64 {
		w := Workload{Form: Masked, Format: decode, Groups: 1, N: 128 * columnTiles, K: 8192, Limits: hopper}
		halved := H100.TimeOfSizes(kernel, w, 1024, []int{1024})
		w.Signals = true
		return halved / H100.TimeOfSizes(kernel, w, 1024, []int{1024})
	}
	assert.Less(t, shareOfWholeTime(49), 0.9, "196 tiles are a wave and 64")
	assert.InDelta(t, 1, shareOfWholeTime(50), 1e-9)
}

func TestOnlyLongKernelsWithManyRowsLeaveTheSmallTiles(t *testing.T) {
	isSmall := func(groups, rows int) bool {
		return plan(Workload{Form: Masked, Format: decode, Groups: groups, N: 4096, K: 7168, Limits: hopper}, rows).StageBlocks > 1
	}
	assert.True(t, isSmall(4, 80))
	assert.True(t, isSmall(48, 8))
	assert.False(t, isSmall(48, 80))
}
