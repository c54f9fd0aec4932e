package tensor

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func strided(shape, strides []int) View {
	view := Of("t", make([]float32, 1024), Float32, shape...)
	copy(view.Strides[:], strides)
	return view
}

func TestStridesOfSingleElementsDoNotMatter(t *testing.T) {
	view := strided([]int{1, 4, 1}, []int{7, 1, 9})
	c := CheckOn(CPU, "t")
	c.Dense(&view, Float32, 1, 4, 1)
	c.NoOverlap(&view)
	require.NoError(t, c.Err)
}

func TestOverlap(t *testing.T) {
	for _, example := range []struct {
		shape, strides []int
		overlaps       bool
	}{
		{[]int{4, 8}, []int{8, 1}, false},
		{[]int{4, 8}, []int{7, 1}, true},
		{[]int{4, 8}, []int{0, 1}, true},
		{[]int{4, 8}, []int{1, 1}, true},
		{[]int{2, 4, 8}, []int{8, 16, 1}, false},
		{[]int{3, 4, 8}, []int{8, 16, 1}, true},
	} {
		view, c := strided(example.shape, example.strides), CheckOn(CPU, "t")
		c.NoOverlap(&view)
		assert.Equal(t, example.overlaps, c.Err != nil, "%v", example)
	}
}

func TestTheFirstBrokenRuleIsKept(t *testing.T) {
	view, c := strided([]int{2, 3}, nil), CheckOn(1, "x")
	c.Shape(&view, Int32, 5)
	c.Range("n", 7, 0, 3)
	require.EqualError(t, c.Err, "t is on cpu, but must be on cuda:1 like x")
}

func TestDTypesHavePyTorchsNames(t *testing.T) {
	assert.Equal(t, "float8_e4m3fn", E4M3.String())
	assert.Equal(t, "bfloat16", BFloat16.String())
	assert.Equal(t, "uint8", DTypeOf(1, 8, 1).String())
	assert.Equal(t, 1, DTypeOf(17, 4, 2).Bytes())
}
