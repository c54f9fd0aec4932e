package jit_test

import (
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

func program(body string) jit.Program {
	// A macro's value may run on to further lines, which lets a test bring its own kernel.
	return jit.Program{File: "common/basics.cuh", Constants: map[string]any{
		"UNUSED": "\n" + `extern "C" __global__ void kernel(int* out) {` + body + "}",
	}}
}

func TestACubinNamesItsKernelsAndNoOtherFunctions(t *testing.T) {
	jittest.NeedCompiler(t)
	const source = `
		extern "C" __noinline__ __device__ int moego_helper(int* out) { return *out; }
		extern "C" __global__ void moego_pack(int* out) { *out = moego_helper(out + 1); }
		extern "C" __global__ void moego_pack_rows(int* out) { *out = 2; }`
	cubin, _, err := jit.Program{File: "common/basics.cuh", Constants: map[string]any{"UNUSED": source}}.Compile(jit.Hopper)
	require.NoError(t, err)
	assert.Equal(t, []string{"moego_pack", "moego_pack_rows"}, jit.KernelNames(cubin))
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

func cachedFiles(t *testing.T) []string {
	t.Helper()
	names, err := fs.Glob(os.DirFS(jit.CacheFolder()), "*")
	require.NoError(t, err)
	return names
}

func TestAnUnusableCacheDoesNotStopACompile(t *testing.T) {
	jittest.NeedCompiler(t)
	want, _, err := program("").Compile(jit.Hopper)
	require.NoError(t, err)
	for name, spoil := range map[string]func(*testing.T){
		"not a folder": func(t *testing.T) { t.Setenv("DG_JIT_CACHE_DIR", os.DevNull) },
		"no home":      func(t *testing.T) { t.Setenv("DG_JIT_CACHE_DIR", ""); t.Setenv("HOME", "") },
		"read-only": func(t *testing.T) {
			require.NoError(t, os.Mkdir("moego", 0o555))
			if os.Geteuid() == 0 { // whom permissions do not bind
				const nobody = 65534
				if err := syscall.Seteuid(nobody); err != nil {
					t.Skip(err)
				}
				t.Cleanup(func() { require.NoError(t, syscall.Seteuid(0)) })
			}
		},
		"full": func(t *testing.T) {
			var limit syscall.Rlimit
			require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
			require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 100, Max: limit.Max}))
			t.Cleanup(func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit)) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			t.Setenv("DG_JIT_CACHE_DIR", ".")
			spoil(t)
			cubin, err := program("").Cubin(jit.Hopper)
			require.NoError(t, err)
			assert.Equal(t, want, cubin)
			require.NoError(t, filepath.WalkDir(".", func(path string, file fs.DirEntry, err error) error {
				assert.True(t, file.IsDir(), "%s was left behind", path)
				return err
			}))
		})
	}
}

func TestAWarmCacheCompilesNothingAndLosesItsStaleDrafts(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	require.NoError(t, program("does not compile").Publish([]byte("planted")))
	entry := cachedFiles(t)[0]
	for name, age := range map[string]time.Duration{"draft-live": 0, "draft-stale": time.Hour, entry: time.Hour} {
		path := filepath.Join(jit.CacheFolder(), name)
		if name != entry {
			require.NoError(t, os.WriteFile(path, nil, 0o600))
		}
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-age)))
	}
	cubin, err := program("does not compile").Cubin(jit.Hopper)
	require.NoError(t, err)
	assert.Equal(t, "planted", string(cubin))
	assert.ElementsMatch(t, []string{entry, "draft-live"}, cachedFiles(t))
}

func TestAFailedCompileShowsTheLogAndIsNotKept(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	_, err := program("*out = no_such_name;").Load(gpu(jit.Hopper, jit.Hopper), 0, "kernel")
	require.ErrorContains(t, err, "could not compile common/basics.cuh")
	require.ErrorContains(t, err, `"no_such_name" is undefined`)
	assert.Empty(t, cachedFiles(t))
}

// Go aborts if a signal reaches a goroutine's stack, as it does once its handler has lost its flags.
func TestSignalsWorkAfterACompile(t *testing.T) {
	jittest.NeedCompiler(t)
	_, _, err := program("").Compile(jit.Hopper)
	require.NoError(t, err)
	received := make(chan os.Signal, 1)
	signal.Notify(received, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(received)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for _, sent := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		require.NoError(t, syscall.Tgkill(os.Getpid(), syscall.Gettid(), sent))
		assert.Equal(t, sent, <-received)
	}
}

func TestTheCheckOfReportsSeesLocalMemory(t *testing.T) {
	jittest.NeedCompiler(t)
	_, report, err := program("volatile int local[64]; local[out[0]] = 1; *out = local[out[1]];").Compile(jit.Hopper)
	require.NoError(t, err)
	assert.Regexp(t, jittest.Trouble, report)
}
