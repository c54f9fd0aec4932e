package einsum

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/gemm"
	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

func TestKernelCompilesCleanly(t *testing.T) { jittest.CompilesCleanly(t, program) }

func zeros(dtype tensor.DType, rows, columns int) tensor.View {
	return tensor.Of("x", make([]byte, rows*columns*dtype.Bytes()), dtype, rows, columns)
}

func TestHeadsNeedNoTemporaryWhereScalesAndVectorsAreWhole(t *testing.T) {
	const m, n, k = 4, 512, 128
	for splits, inPlace := range map[[3]int]bool{{128, 64, 128}: true, {0, 8, 256}: true, {128, 4, 128}: false, {64, 64, 64}: false} {
		s := SkipHeadMid{Left: splits[0], Gap: splits[1], Right: splits[2], Arguments: Arguments{
			A: gemm.Operand{Values: zeros(tensor.E4M3, m, k), Scales: zeros(tensor.Float32, m, 1)},
			B: gemm.Operand{Values: zeros(tensor.E4M3, n, k), Scales: zeros(tensor.Float32, n/128, 1)},
		}}
		s.D = zeros(tensor.BFloat16, m, n+s.heads()*s.Gap)
		require.NoError(t, s.check())
		assert.Equal(t, inPlace, s.scratchBytes() == 0, "%v", splits)
	}
}

func TestALongSumIntoASmallMatrixIsCutIntoParts(t *testing.T) {
	for _, c := range []struct{ batches, m, n, parts int }{{4096, 128, 128, 128}, {4096, 128, 384, 42}, {4096, 2048, 2048, 1}, {3, 64, 64, 1}} {
		var e Einsum
		e.A.Values, e.D = tensor.Of[byte]("a", nil, tensor.BFloat16, c.batches, c.m, 128), tensor.Of[byte]("d", nil, tensor.Float32, c.m, c.n)
		l := e.sumLayout()
		assert.Equal(t, c.parts, l.parts, "%+v", c)
		assert.GreaterOrEqual(t, l.parts*l.partK, c.batches*128)
	}
}
