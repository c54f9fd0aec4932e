package hyper

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

func TestTheLargestKernelCompilesCleanlyEverywhere(t *testing.T) {
	jittest.CompilesCleanly(t, kernelFor(tiles[len(tiles)-1], maxColumns).program())
}

func TestEveryTileCompilesCleanly(t *testing.T) {
	jittest.NeedCompiler(t)
	for i, tile := range tiles {
		_, report, err := kernelFor(tile, 8*(1+i%4)).program().Compile(jit.Hopper)
		require.NoError(t, err)
		assert.NotRegexp(t, jittest.Trouble, report)
	}
}

func TestEveryKernelFitsTheSmallestGPU(t *testing.T) {
	for _, tile := range tiles {
		for n := 1; n <= 128; n++ {
			k := kernelFor(tile, n)
			assert.LessOrEqual(t, k.sharedBytes(), maxSharedBytes)
			assert.LessOrEqual(t, k.columns, maxColumns)
			assert.GreaterOrEqual(t, k.Stages, 3)
		}
	}
}

func TestTilesGrowOnceTheSMsAreFull(t *testing.T) {
	for _, c := range []struct{ m, splits, sms, rows int }{
		{1, 64, 132, 16}, {128, 16, 132, 16}, {128, 16, 48, 64}, {4096, 1, 132, 32}, {8192, 1, 132, 64}, {1 << 20, 1, 108, 64},
	} {
		assert.Equal(t, c.rows, choose(c.m, 24, c.splits, c.sms).Rows, "%+v", c)
	}
}
