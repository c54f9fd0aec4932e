package jit_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

func program(body string) jit.Program {
	// A macro's value may run on to further lines, which lets a test bring its own kernel.
	return jit.Program{File: "common/basics.cuh", Constants: map[string]any{
		"UNUSED": "\n" + `extern "C" __global__ void kernel(int* out) {` + body + "}",
	}}
}

func TestTheCacheIsUsedAndMended(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	build := func(body string) ([]byte, []string) {
		cubin, err := program(body).Cubin(jit.Hopper)
		require.NoError(t, err)
		entries, err := filepath.Glob(filepath.Join(jit.CacheFolder(), "*"))
		require.NoError(t, err)
		return cubin, entries
	}
	stat := func(path string) os.FileInfo {
		info, err := os.Stat(path)
		require.NoError(t, err)
		return info
	}
	first, entries := build("*out = 1;")
	require.Len(t, entries, 1)
	written := stat(entries[0])
	build("*out = 1;")
	assert.True(t, os.SameFile(written, stat(entries[0])), "a warm cache must not be written again")

	require.NoError(t, os.Truncate(entries[0], 100))
	mended, _ := build("*out = 1;")
	assert.Equal(t, first, mended)
	assert.Equal(t, written.Size(), stat(entries[0]).Size())

	other, entries := build("*out = 2;")
	assert.NotEqual(t, first, other)
	assert.Len(t, entries, 2)
}

func TestAnUnusableCacheDoesNotStopACompile(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", os.DevNull)
	cubin, err := program("").Cubin(jit.Hopper)
	require.NoError(t, err)
	assert.NotEmpty(t, cubin)
}

func TestAFailedCompileShowsTheLog(t *testing.T) {
	jittest.NeedCompiler(t)
	_, _, err := program("*out = no_such_name;").Compile(jit.Hopper)
	require.ErrorContains(t, err, `"no_such_name" is undefined`)
}

func TestTheCheckOfReportsSeesLocalMemory(t *testing.T) {
	jittest.NeedCompiler(t)
	_, report, err := program("volatile int local[64]; local[out[0]] = 1; *out = local[out[1]];").Compile(jit.Hopper)
	require.NoError(t, err)
	assert.Regexp(t, jittest.Trouble, report)
}

func TestOtherGPUsAreRefusedByName(t *testing.T) {
	_, err := program("").Load(&cuda.Device{Name: "A100", Properties: cuda.Properties{Arch: 80}}, 0, "kernel")
	require.ErrorContains(t, err, "cuda:0 (A100) is SM80")
}
