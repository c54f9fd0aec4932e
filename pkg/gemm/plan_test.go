package gemm

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
)

func TestEveryTileCompilesCleanly(t *testing.T) {
	for _, tile := range Tiles {
		t.Run(fmt.Sprint(tile), func(t *testing.T) {
			t.Parallel()
			assert.LessOrEqual(t, tile.sharedBytes(), 232448)
			jittest.CompilesCleanly(t, tile.Program())
		})
	}
}

func TestEveryPlanFitsItsProblem(t *testing.T) {
	draw := rand.New(rand.NewPCG(1, 2))
	size := func(bits int) int { return 1 + draw.IntN(1<<draw.IntN(bits+1)) }
	for range 20000 {
		w := Workload{
			Form: Form(draw.IntN(2)), Groups: size(9), N: 8 * size(14), K: size(16),
			Limits: Limits{SMs: 1 + draw.IntN(132), RowMultiple: size(9) - 1, ColumnMultiple: size(9) - 1},
		}
		rows := size(20)
		tile := plan(w, rows)
		require.Contains(t, Tiles, tile)
		require.True(t, tile.fits(w.K, w.Limits.SMs), "%+v for %+v", tile, w)
		require.Equal(t, choose(w, rows), tile)
	}
}

func TestPlansFollowTheProblem(t *testing.T) {
	w := Workload{Form: Dense, Groups: 1, N: 2048, K: 8192, Limits: Limits{SMs: 132}}
	assert.LessOrEqual(t, plan(w, 1).Columns, 32, "one row needs narrow tiles to occupy the SMs")
	assert.GreaterOrEqual(t, plan(w, 8192).Rows*plan(w, 8192).Columns, 128*160)
	w.Limits.ColumnMultiple = 128
	assert.Equal(t, 128, plan(w, 1).Columns)
}
