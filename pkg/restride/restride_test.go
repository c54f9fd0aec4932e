package restride

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

func TestKernelsCompileCleanly(t *testing.T) { jittest.CompilesCleanly(t, program) }

func TestCopyTransposes(t *testing.T) {
	source, result := tensor.Of("source", []uint16{1, 2, 3, 4, 5, 6}, tensor.BFloat16, 2, 3), make([]uint16, 6)
	require.NoError(t, Copy(source.Transposed(), tensor.Of("target", result, tensor.BFloat16, 3, 2), 0))
	assert.Equal(t, []uint16{1, 4, 2, 5, 3, 6}, result)
}
