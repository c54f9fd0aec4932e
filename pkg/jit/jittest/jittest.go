// Package jittest compiles kernels in tests, with no GPU.
package jittest

import (
	"fmt"
	"regexp"
	"strconv"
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

// OtherArchs are those besides Hopper that portable programs are compiled for.
var OtherArchs = []int{jit.Ampere, 86, 89, 100, 103, 120, 121}

// CompilesCleanly fails on any Trouble on Hopper and, if the program is portable, on a warning for any of OtherArchs.
func CompilesCleanly(t *testing.T, program jit.Program) {
	t.Helper()
	NeedCompiler(t)
	assert.NotRegexp(t, Trouble, report(t, program, jit.Hopper))
	if program.Portable {
		compilesForOthers(t, program)
	}
}

// CompilesWithin is CompilesCleanly for a portable program that may use so many bytes of stack.
func CompilesWithin(t *testing.T, program jit.Program, stackBytes int) {
	t.Helper()
	NeedCompiler(t)
	text := report(t, program, jit.Hopper)
	assert.NotContains(t, text, "warning")
	used, err := strconv.Atoi(regexp.MustCompile(`(\d+) bytes stack frame`).FindStringSubmatch(text)[1])
	require.NoError(t, err)
	assert.LessOrEqual(t, used, stackBytes)
	compilesForOthers(t, program)
}

func compilesForOthers(t *testing.T, program jit.Program) {
	t.Helper()
	for _, arch := range OtherArchs {
		t.Run(fmt.Sprintf("SM%d", arch), func(t *testing.T) {
			t.Parallel()
			if err := compiler(t).Targets(arch); err != nil {
				t.Skip(err)
			}
			assert.NotContains(t, report(t, program, arch, Quickly), "warning")
		})
	}
}

// Quickly turns ptxas's optimiser off; it still refuses what an architecture lacks. NVRTC's own --Ofast-compile would
// save more, but it changes the code of every later compilation in the process.
const Quickly = "--ptxas-options=-O0"

func compiler(t *testing.T) *jit.Compiler {
	t.Helper()
	compiler, err := jit.OpenCompiler()
	require.NoError(t, err)
	return compiler
}

func report(t *testing.T, program jit.Program, arch int, options ...string) string {
	t.Helper()
	_, report, err := program.Compile(arch, options...)
	require.NoError(t, err)
	require.Contains(t, report, "bytes spill stores", "ptxas's report is missing")
	return report
}
