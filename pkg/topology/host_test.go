package topology

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheVariableReplacesTheBootID(t *testing.T) {
	t.Setenv("MOEGO_HOST_ID", "elsewhere")
	defer func(path string) { bootIDFile = path }(bootIDFile)
	for _, bootIDFile = range []string{bootIDFile, filepath.Join(t.TempDir(), "missing")} {
		place, err := Here("")
		require.NoError(t, err)
		assert.Equal(t, "elsewhere", place.Host)
	}

	t.Setenv("MOEGO_HOST_ID", "")
	_, err := Here("")
	require.ErrorContains(t, err, "set MOEGO_HOST_ID")
}
