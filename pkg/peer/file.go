package peer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// FileRef leads other processes to an anonymous file: it has the path of a descriptor, and the inode that is behind it.
// Only the same user can follow it, /dev/shm's size does not limit the file, and nothing is left when the process ends.
type FileRef struct {
	File  string
	Inode uint64
}

func newAnonymousFile(bytes int) (*os.File, FileRef, error) {
	descriptor, err := unix.MemfdCreate("moego", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, FileRef{}, fmt.Errorf("creating shared memory: %w", err)
	}
	file := os.NewFile(uintptr(descriptor), "shared memory")
	var status unix.Stat_t
	if err := errors.Join(file.Chmod(0o600), file.Truncate(int64(bytes)), unix.Fstat(descriptor, &status)); err != nil {
		return nil, FileRef{}, errors.Join(err, file.Close())
	}
	return file, FileRef{fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), descriptor), status.Ino}, nil
}

var errAnotherFile = errors.New("is another file here")

// verify does not open the file: in another process namespace the path may lead to a stranger's.
func (s FileRef) verify(bytes int) error {
	var status unix.Stat_t
	if err := unix.Stat(s.File, &status); err != nil {
		return fmt.Errorf("%s: %w", s.File, err)
	}
	if status.Ino != s.Inode || status.Size != int64(bytes) {
		return fmt.Errorf("%s %w", s.File, errAnotherFile)
	}
	return nil
}
