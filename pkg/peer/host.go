package peer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"moego/pkg/topology"
)

// HostMemory is shared memory for CPU ranks. It is an anonymous file that peers open through /proc, so only the same
// user can reach it, /dev/shm's size does not limit it, and nothing is left behind however the process ends.
type HostMemory struct {
	Offer Offer
	Ranks [][]byte // every rank's memory, after Attach
	file  *os.File
}

// NewHostMemory allocates this rank's zeroed memory. Pages are committed as they are touched.
func NewHostMemory(bytes int) (*HostMemory, error) {
	place, err := topology.Here("")
	if err != nil {
		return nil, err
	}
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, err
	}
	if total := int(system.Totalram+system.Totalswap) * int(system.Unit); bytes > total {
		return nil, fmt.Errorf("allocating %d bytes on a host with %d bytes of memory", bytes, total)
	}
	descriptor, err := unix.MemfdCreate("moego", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	file := os.NewFile(uintptr(descriptor), "shared memory")
	var status unix.Stat_t
	if err := errors.Join(file.Chmod(0o600), file.Truncate(int64(bytes)), unix.Fstat(descriptor, &status)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	path := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), descriptor)
	return &HostMemory{Offer: Offer{Place: place, Bytes: bytes, File: path, Inode: status.Ino}, file: file}, nil
}

// Attach maps every rank's memory. A zero offer stands for a rank out of reach, whose memory is nil.
func (m *HostMemory) Attach(offers []Offer) error {
	for rank, offer := range offers {
		memory, err := mapFile(offer)
		if err != nil {
			return fmt.Errorf("mapping the memory of rank %d, which must run as the same user and in the same process "+
				"namespace: %w", rank, err)
		}
		m.Ranks = append(m.Ranks, memory)
	}
	return nil
}

func mapFile(offer Offer) (memory []byte, err error) {
	if offer == (Offer{}) {
		return nil, nil
	}
	// In another process namespace the path may lead to a stranger's file, which must not even be opened.
	var status unix.Stat_t
	if err := unix.Stat(offer.File, &status); err != nil {
		return nil, fmt.Errorf("%s: %w", offer.File, err)
	}
	if status.Ino != offer.Inode || status.Size != int64(offer.Bytes) {
		return nil, fmt.Errorf("%s is another file here", offer.File)
	}
	file, err := os.OpenFile(offer.File, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	return unix.Mmap(int(file.Fd()), 0, offer.Bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// Close waits for nobody: a rank's memory lasts until its last peer has unmapped it.
func (m *HostMemory) Close() error {
	err := m.file.Close()
	for _, memory := range m.Ranks {
		if memory != nil {
			err = errors.Join(err, unix.Munmap(memory))
		}
	}
	m.Ranks = nil
	return err
}
