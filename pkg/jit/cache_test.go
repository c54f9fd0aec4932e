package jit

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDamagedEntriesAreNotRead(t *testing.T) {
	entry, cubin := cacheEntry{folder: filepath.Join(t.TempDir(), "new")}, bytes.Repeat([]byte("code"), 100)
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

func TestRacingWritersPublishOneWholePrivateEntry(t *testing.T) {
	entry, cubin := cacheEntry{folder: t.TempDir()}, bytes.Repeat([]byte("code"), 1<<16)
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
