package gemm

import (
	"fmt"
	"math/rand/v2"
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
	}
)

func TestEveryTileCompilesCleanly(t *testing.T) {
	for _, format := range formats {
		for _, tile := range format.Tiles() {
			if kernel, legal := KernelFor(tile, Workload{Format: format, K: 512, Limits: hopper}); legal {
				t.Run(fmt.Sprint(kernel), func(t *testing.T) {
					t.Parallel()
					jittest.CompilesCleanly(t, kernel.Program())
				})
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
		Form: Form(draw.IntN(int(PackedDepths))), Format: formats[draw.IntN(len(formats))],
		Groups: size(9), N: 8 * size(14), K: size(16),
		Limits: Limits{SMs: 1 + draw.IntN(132), RowMultiple: size(3) - 1, ColumnMultiple: size(9) - 1},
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
			require.Zero(t, scaleBlock%(k.StageBlocks*k.blockDepth()), "a stage would straddle groups along K")
		}
		if planned[w.Format] == nil {
			planned[w.Format] = map[Tile]bool{}
		}
		k.Stages = 0
		planned[w.Format][k.Tile] = true
	}
	for _, format := range []Format{formats[0], formats[2], formats[4], formats[6], formats[7]} {
		for _, tile := range format.Tiles() {
			tile.Stages = 0
			assert.True(t, planned[format][tile], "%+v is never chosen for %+v", tile, format)
		}
	}
}

// dealt follows deal_groups in scheduler.cuh: the tiles of one block, in order, as group, row, column and rows.
func dealt(t Tile, counts []int, n, band, blocks, block int) (tiles [][4]int) {
	unitRows, unitColumns := t.unit()
	columnUnits, twin, unit := tensor.CeilDiv(n, unitColumns), block%t.clusterBlocks(), block/t.clusterBlocks()
	clusters, dealt := blocks/t.clusterBlocks(), unit
	for group, rows := range counts {
		rowUnits := tensor.CeilDiv(rows, unitRows)
		band := tensor.CeilDiv(rowUnits, max(1, (rowUnits+band/2)/band))
		for ; unit < rowUnits*columnUnits; unit, dealt = unit+clusters, dealt+clusters {
			bandStart := unit / (band * columnUnits) * band
			height, inBand := min(band, rowUnits-bandStart), unit-bandStart*columnUnits
			rotation := (dealt - inBand%height) / clusters % height * (height - (clusters-1)%height)
			row := (bandStart+(inBand+rotation)%height)*unitRows + twin*(unitRows-t.Rows)
			column := inBand/height*unitColumns + twin*(unitColumns-t.Columns)
			if column >= n {
				tiles = append(tiles, [4]int{group, row, column, 0})
			} else {
				tiles = append(tiles, [4]int{group, row, column, max(0, min(t.Rows, rows-row))})
			}
		}
		unit -= rowUnits * columnUnits
	}
	return tiles
}

// Each direction has its own rule: twins that share A need the same rows, and twins that share B the same columns.
func TestTwinsShareTheirOperandAndTilesCoverTheOutputOnce(t *testing.T) {
	draw := rand.New(rand.NewPCG(7, 8))
	for _, format := range formats {
		for _, tile := range format.Tiles() {
			for range 30 {
				counts, n, sms := []int{draw.IntN(6000), 0, 1, draw.IntN(700)}, 8*(1+draw.IntN(150)), 2+draw.IntN(131)
				problem := Problem{Form: Masked, D: tensor.View{Dims: 3, Shape: [6]int{len(counts), 6000, n}}}
				job := gpuJob{Kernel: Kernel{tile, format}, sms: sms}
				blocks, band := job.blocks(&problem), job.bandUnits(&problem)
				require.LessOrEqual(t, blocks, sms)
				require.Zero(t, blocks%tile.clusterBlocks())

				seen, elements := map[[4]int]bool{}, 0
				for block := range blocks {
					own, first := dealt(tile, counts, n, band, blocks, block), dealt(tile, counts, n, band, blocks, block&^1)
					for _, each := range own {
						require.False(t, seen[each])
						seen[each], elements = true, elements+each[3]*min(tile.Columns, n-each[2])
					}
					if tile.Multicast != NoMulticast {
						require.Len(t, own, len(first), "twins must stay in step")
						for i, shared := range own {
							require.Equal(t, first[i][0], shared[0], "a pair straddles groups")
							require.Equal(t, first[i][tile.Multicast], shared[tile.Multicast])
						}
					}
				}
				require.Equal(t, (counts[0]+counts[2]+counts[3])*n, elements)
			}
		}
	}
}

func TestASweepOfMCompilesAtMostTwelveKernels(t *testing.T) {
	for _, format := range formats {
		kernels := map[Kernel]bool{}
		for m := 1; m <= 16384; m++ {
			kernels[plan(Workload{Format: format, Groups: 1, N: 2112, K: 7168, Limits: hopper}, m)] = true
		}
		assert.LessOrEqual(t, len(kernels), 12)
		assert.LessOrEqual(t, len(format.Tiles()), 12, "nor may any other weight need more")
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

func TestOnlyLongKernelsWithManyRowsLeaveTheSmallTiles(t *testing.T) {
	isSmall := func(groups, rows int) bool {
		return plan(Workload{Form: Masked, Format: decode, Groups: groups, N: 4096, K: 7168, Limits: hopper}, rows).StageBlocks > 1
	}
	assert.True(t, isSmall(4, 80))
	assert.True(t, isSmall(48, 8))
	assert.False(t, isSmall(48, 80))
}
