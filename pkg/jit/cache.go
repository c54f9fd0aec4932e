package jit

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"moego/pkg/env"
)

const (
	draftPrefix   = "draft-"
	draftLifetime = time.Minute // writing takes milliseconds, and a writer that loses its draft only fails to publish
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
	user   int
}

func (e cacheEntry) path() string {
	return filepath.Join(e.folder, fmt.Sprintf("%x.kernel", e.key[:16]))
}

func (e cacheEntry) checksum(cubin []byte) []byte {
	sum := sha256.Sum256(slices.Concat(e.key[:], cubin))
	return sum[:]
}

// private says that nobody else can have written the file. It is code that will run, and anyone can make a checksum.
func (e cacheEntry) private(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o022 == 0 && int(info.Sys().(*syscall.Stat_t).Uid) == e.user
}

func (e cacheEntry) read() (cubin []byte, ok bool) {
	if e.folder == "" {
		return nil, false
	}
	// A link's target is chosen by whoever made the link, and opening a pipe would wait for ever.
	file, err := os.OpenFile(e.path(), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, false
	}
	defer func() { _ = file.Close() }()
	if !e.private(file) {
		return nil, false
	}
	content, err := io.ReadAll(file)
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
	draft, err := os.CreateTemp(e.folder, draftPrefix)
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

// removeStaleDrafts clears up after processes that were killed while they wrote.
func removeStaleDrafts(folder string) {
	files, _ := os.ReadDir(folder) // there may be no cache yet
	for _, file := range files {
		if !strings.HasPrefix(file.Name(), draftPrefix) {
			continue
		}
		if info, err := file.Info(); err == nil && time.Since(info.ModTime()) > draftLifetime {
			_ = os.Remove(filepath.Join(folder, file.Name())) // another process may be first
		}
	}
}
