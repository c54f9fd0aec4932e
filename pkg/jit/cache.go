package jit

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"moego/pkg/env"
)

// CacheFolder is where compiled kernels are kept, or "" if there is nowhere.
// Engines set the variable after the import and keep files of their own in it, hence the fresh read and the subfolder.
func CacheFolder() string {
	if folder := env.Get("DG_JIT_CACHE_DIR"); folder != "" {
		return filepath.Join(folder, "moego")
	}
	if home := env.Get("HOME"); home != "" {
		return filepath.Join(home, ".deep_gemm", "moego")
	}
	return ""
}

// cacheEntry is one file: a checksum of the key and the cubin, then the cubin.
type cacheEntry struct {
	folder string
	key    [sha256.Size]byte
}

func (e cacheEntry) path() string {
	return filepath.Join(e.folder, fmt.Sprintf("%x.kernel", e.key[:16]))
}

func (e cacheEntry) checksum(cubin []byte) []byte {
	sum := sha256.Sum256(slices.Concat(e.key[:], cubin))
	return sum[:]
}

func (e cacheEntry) read() (cubin []byte, ok bool) {
	if e.folder == "" {
		return nil, false
	}
	content, err := os.ReadFile(e.path())
	if err != nil || len(content) <= sha256.Size {
		return nil, false
	}
	cubin = content[sha256.Size:]
	return cubin, bytes.Equal(content[:sha256.Size], e.checksum(cubin))
}

// write publishes by renaming, so ranks that race each see a whole entry or none, and no lock can be left behind.
func (e cacheEntry) write(cubin []byte) error {
	if err := os.MkdirAll(e.folder, 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(e.folder, "draft-*")
	if err != nil {
		return err
	}
	_, err = draft.Write(slices.Concat(e.checksum(cubin), cubin))
	if err = errors.Join(err, draft.Close()); err == nil {
		err = os.Rename(draft.Name(), e.path())
	}
	if err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return nil
}
