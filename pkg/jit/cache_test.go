package jit

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDamagedEntriesAreNotRead(t *testing.T) {
	entry, cubin := cacheEntry{folder: filepath.Join(t.TempDir(), "new"), user: os.Geteuid()}, bytes.Repeat([]byte("code"), 100)
	require.NoError(t, entry.write(cubin))
	got, ok := entry.read()
	require.True(t, ok)
	assert.Equal(t, cubin, got)

	whole, err := os.ReadFile(entry.path())
	require.NoError(t, err)
	flipped := bytes.Clone(whole)
	flipped[200] ^= 1
	for _, damaged := range [][]byte{nil, whole[:10], whole[:len(whole)-1], flipped} {
		require.NoError(t, os.WriteFile(entry.path(), damaged, 0o600))
		_, ok := entry.read()
		assert.False(t, ok)
	}
}

func TestOnlyEntriesThatNobodyElseCouldWriteAreRead(t *testing.T) {
	for name, spoil := range map[string]func(*cacheEntry) error{
		"another owner":      func(e *cacheEntry) error { e.user++; return nil }, //nolint:unparam // the map fixes the signature
		"writable by group":  func(e *cacheEntry) error { return os.Chmod(e.path(), 0o620) },
		"writable by others": func(e *cacheEntry) error { return os.Chmod(e.path(), 0o602) },
		"a pipe":             func(e *cacheEntry) error { return errors.Join(os.Remove(e.path()), syscall.Mkfifo(e.path(), 0o600)) },
		"a link": func(e *cacheEntry) error {
			return errors.Join(os.Rename(e.path(), e.path()+"2"), os.Symlink(e.path()+"2", e.path()))
		},
	} {
		entry := cacheEntry{folder: filepath.Join(t.TempDir(), "new"), user: os.Geteuid()}
		require.NoError(t, entry.write([]byte("code")))
		spoiled := entry
		require.NoError(t, spoil(&spoiled))
		_, ok := spoiled.read()
		assert.False(t, ok, name)

		require.NoError(t, entry.write([]byte("code")))
		_, ok = entry.read()
		assert.True(t, ok, "writing again must mend %s", name)
		folder, err := os.Stat(entry.folder)
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o700), folder.Mode().Perm())
	}
}

func TestTheKeyCoversAllThatShapesTheCodeAndNoPath(t *testing.T) {
	program, compiler := Program{File: "a.cu", Constants: map[string]any{"X": 1}}, Compiler{Path: "/here", Major: 12, Minor: 9}
	key := program.entry(&compiler, Hopper).key
	assert.Equal(t, key, program.entry(&Compiler{Path: "/there", Major: 12, Minor: 9}, Hopper).key)
	for name, other := range map[string]cacheEntry{
		"file":         Program{File: "b.cu", Constants: program.Constants}.entry(&compiler, Hopper),
		"constant":     Program{File: "a.cu", Constants: map[string]any{"X": 2}}.entry(&compiler, Hopper),
		"architecture": program.entry(&compiler, Ampere),
		"pose":         Program{File: "a.cu", Constants: program.Constants, Posing: Ampere}.entry(&compiler, Hopper),
		"major":        program.entry(&Compiler{Path: "/here", Major: 13, Minor: 9}, Hopper),
		"minor":        program.entry(&Compiler{Path: "/here", Major: 12, Minor: 8}, Hopper),
	} {
		assert.NotEqual(t, key, other.key, name)
	}
	defer func(embedded func() []header) { headers = embedded }(headers)
	edited := slices.Clone(headers())
	edited[0].text += " "
	headers = func() []header { return edited }
	assert.NotEqual(t, key, program.entry(&compiler, Hopper).key, "a header's text")
}

func TestRacingWritersPublishOneWholePrivateEntry(t *testing.T) {
	entry, cubin := cacheEntry{folder: t.TempDir(), user: os.Geteuid()}, bytes.Repeat([]byte("code"), 1<<16)
	var writers sync.WaitGroup
	for range 16 {
		writers.Go(func() {
			err := entry.write(cubin)
			_, ok := entry.read()
			assert.True(t, ok && err == nil, "%v", err)
		})
	}
	writers.Wait()
	files, err := os.ReadDir(entry.folder)
	require.NoError(t, err)
	require.Len(t, files, 1)
	info, err := files[0].Info()
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestCacheFolderFollowsTheEnvironment(t *testing.T) {
	t.Setenv("DG_JIT_CACHE_DIR", "/cache")
	t.Setenv("HOME", "/user")
	assert.Equal(t, "/cache/moego", CacheFolder())
	t.Setenv("DG_JIT_CACHE_DIR", "")
	assert.Equal(t, "/user/.deep_gemm/moego", CacheFolder())
	t.Setenv("HOME", "")
	assert.Empty(t, CacheFolder())
}

func TestMemoKeepsValuesButNotFailures(t *testing.T) {
	var memo Memo[string, int]
	_, err := memo.Get("key", func() (int, error) { return 1, errors.New("failed") })
	require.Error(t, err)
	for _, made := range []int{2, 3} {
		value, err := memo.Get("key", func() (int, error) { return made, nil })
		require.NoError(t, err)
		assert.Equal(t, 2, value)
	}
}
