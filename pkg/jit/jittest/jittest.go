// Package jittest compiles kernels in tests, with no GPU.
package jittest

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/env"
	"moego/pkg/jit"
)

// NeedCompiler skips the test unless MOEGO_NVRTC names a compiler, as it does under `make test`.
func NeedCompiler(t *testing.T) {
	t.Helper()
	if env.Get("MOEGO_NVRTC") == "" {
		t.Skip("MOEGO_NVRTC does not name an NVRTC library")
	}
}

// Trouble matches a warning, a spill or any other use of the stack, and ptxas's C75xx notices, which say that it has
// serialised wgmma or ignored setmaxnreg.
const Trouble = `[1-9]\d* bytes (spill|stack frame)|C75\d\d|serialized|warning`

// CompilesCleanly fails on any Trouble.
func CompilesCleanly(t *testing.T, program jit.Program) {
	t.Helper()
	NeedCompiler(t)
	archs := []int{jit.Hopper}
	if program.Portable {
		archs = append(archs, jit.Ampere, 89, 100, 120, 121)
	}
	for _, arch := range archs {
		_, report, err := program.Compile(arch)
		require.NoError(t, err)
		require.Contains(t, report, "bytes spill stores", "ptxas's report is missing")
		assert.NotRegexp(t, Trouble, report)
	}
}
