package scale

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

func TestKernelsCompileCleanly(t *testing.T) { jittest.CompilesCleanly(t, program) }

func entries(name string, values ...int32) tensor.View {
	return tensor.Of(name, values, tensor.Int32, len(values))
}

func TestPackingSkipsPadding(t *testing.T) {
	packing := Packing{
		Scales: tensor.Of("sf", []float32{1, 2, -3.7, 0.3, 0.5, 0}, tensor.Float32, 3, 2), Rows: 3, RowsPerScale: 1,
		Ends: entries("psum_layout", 1, 2, 3), Alignment: 2,
	}
	result := []uint32{9, 9, 9}
	packed := tensor.Of("packed", result, tensor.Int32, 3, 1)
	require.NoError(t, packing.Run(&packed, 0))
	assert.Equal(t, []uint32{0x807F, 0, 0x7E}, result)

	packing.Ends = entries("psum_layout", 1, 4)
	require.ErrorContains(t, packing.Run(&packed, 0), "psum_layout[1] is 4")
	packing.Ends = tensor.View{}
	require.ErrorContains(t, packing.Run(&packed, 0), "sf holds -3.7 in row 1")
}

func TestEachKGroupStartsAWord(t *testing.T) {
	packing := KGrouped{
		Scales: tensor.Of("sf", []float32{1, 2, 4, 8, 16, 32}, tensor.Float32, 6, 1),
		Groups: entries("grouped_layout", 130, 0, 1), Sizes: []int64{130, 0, 1}, KPerScale: 32, Alignment: 128,
	}
	result := make([]uint32, 3)
	packed := tensor.Of("packed", result, tensor.Int32, 3, 1)
	require.NoError(t, packing.Run(&packed, 0))
	assert.Equal(t, []uint32{0x8281807F, 0x83, 0x84}, result)

	clear(result)
	packing.Groups, packing.Sizes, packing.HasEnds = entries("grouped_layout", 130, 256, 257), nil, true
	require.NoError(t, packing.Run(&packed, 0))
	assert.Equal(t, []uint32{0x8281807F, 0x83, 0x84}, result)
}
