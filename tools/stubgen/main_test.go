package main

import (
	"go/types"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGeneratedFilesAreCurrent(t *testing.T) {
	// Listing the sources makes Go's test cache notice a new one.
	_, err := filepath.Glob("../../pkg/*/*.go")
	require.NoError(t, err)

	files, err := generate()
	require.NoError(t, err)
	for path, wanted := range files {
		committed, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, wanted, string(committed), "%s is stale: run `go generate ./pkg/api`", path)
	}
}

func TestSample(t *testing.T) {
	loaded, err := load("./testdata/sample")
	require.NoError(t, err)

	stubs, err := entryStubs(loaded[0])
	require.NoError(t, err)
	assert.Equal(t, `
    def Everything(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        num_sms: int,
        mode: int,
        async_: bool,
        limit: float,
        expr: str,
        layer: int | None,
        stream: int | None,
        /,
        *outputs: torch.Tensor,
    ) -> tuple[bool, str, list[int], list[TensorDescription], int | None]:
        """Everything takes \"all\" types."""

    def Helped(
        self,
        num_sms: int,
        mode: int,
        /,
    ) -> None:
        """Helped is served through a generic helper."""
`, strings.TrimPrefix(stubs, header+entriesPreamble))

	constants, err := constantsModule(loaded)
	require.NoError(t, err)
	assert.Contains(t, constants, "\nMODE_LOW_LATENCY: Final = 1\n")
	assert.NotContains(t, constants, "UNMARKED")

	_, err = constantsModule(append(loaded, loaded...))
	assert.ErrorContains(t, err, "the second constant named MODE_LOW_LATENCY")
}

func TestUnservableTypesAreRefused(t *testing.T) {
	float := types.Typ[types.Float32]
	_, err := typedStub(types.NewStruct([]*types.Var{types.NewField(0, nil, "Limit", float, false)}, nil), types.Typ[types.Int])
	require.ErrorContains(t, err, "the field Limit has type float32")
	_, err = typedStub(types.NewStruct(nil, nil), float)
	require.ErrorContains(t, err, "no result can have type float32")
}
