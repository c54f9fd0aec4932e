package scale

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/tensor"
)

func TestMNMajorStrides(t *testing.T) {
	sf := tensor.Of("sf", make([]float32, 2*5*3), tensor.Float32, 2, 5, 3)
	strides, err := MNMajorStrides(&sf)
	require.NoError(t, err)
	assert.Equal(t, []int{24, 1, 8}, strides)
}
