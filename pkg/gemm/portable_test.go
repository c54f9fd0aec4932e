package gemm

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
)

var (
	fp8Blocks, bf16Values = Encoding{8, 128, FloatScales, false}, Encoding{16, 128, FloatScales, false}
	mxFP8, mxFP4, nvFP4   = Encoding{8, 32, ExponentScales, false}, Encoding{4, 32, ExponentScales, false}, Encoding{4, 16, E4M3Scales, false}

	portableFormats = []Format{
		{Portable: true, FP8: true, A: Encoding{8, 128, ExponentScales, false}, B: Encoding{4, 32, FloatScales, false}, OutputBytes: 4},
		{Portable: true, FP8: true, A: nvFP4, B: nvFP4, OutputBytes: 2},
		{Portable: true, A: bf16Values, B: bf16Values, OutputBytes: 2, Gated: true},
		{Portable: true, FP8: true, A: fp8Blocks, B: Encoding{8, 128, FloatScales, true}, OutputBytes: 2},
		{Portable: true, FP8: true, A: fp8Blocks, B: Encoding{8, 128, FloatScales, true}, OutputBytes: 2, Gated: true},
		{Portable: true, FP8: true, A: mxFP8, B: mxFP4, OutputBytes: 2},
		{Portable: true, FP8: true, A: fp8Blocks, B: mxFP4, OutputBytes: 2},
	}
)

// Compiling every pair of tile and format for every GPU would take minutes, so each format takes the next tile.
func TestThePortableKernelCompiles(t *testing.T) {
	jittest.CompilesCleanly(t, nibblesProgram)
	for i, format := range portableFormats {
		format.FP8MMA = i == 3
		kernel, legal := KernelFor(portableTiles[i%len(portableTiles)], Workload{Format: format, SharedBytes: 99 << 10})
		require.True(t, legal)
		t.Run(fmt.Sprint(kernel), func(t *testing.T) {
			t.Parallel()
			// The compiler fills the registers, and then sets aside a few values that the main loop does not use.
			jittest.CompilesWithin(t, kernel.Program(), 128)
		})
	}
}

func TestPortablePlansFitEveryGPUsSharedMemory(t *testing.T) {
	draw, planned := rand.New(rand.NewPCG(1, 2)), map[[2]int]bool{}
	for range 20000 {
		w, rows := randomWorkload(draw)
		w.Format, w.SharedBytes = portableFormats[draw.IntN(len(portableFormats))], []int{99, 163, 227}[draw.IntN(3)]<<10
		w.Signals = draw.IntN(5) == 0
		k := plan(w, rows)
		require.Equal(t, w.Format, k.Format, "no kernel for %+v", w)
		require.GreaterOrEqual(t, k.Stages, 2)
		require.LessOrEqual(t, k.Blocks*(k.sharedBytes()+reservedPerBlock), w.SharedBytes+reservedPerBlock)
		require.False(t, w.Signals && k.Rows < leastSignalRows)
		planned[[2]int{k.Rows, k.Columns}] = true
	}
	assert.Len(t, planned, len(portableTiles))
}
