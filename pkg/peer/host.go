package peer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"moego/pkg/topology"
)

// HostMemory is shared memory for CPU ranks: an anonymous file, which peers open through /proc.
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
		return nil, fmt.Errorf("allocating %d bytes on a host with %d bytes of memory, %d of them free", bytes, total, int(system.Freeram)*int(system.Unit))
	}
	file, fileRef, err := newAnonymousFile(bytes)
	if err != nil {
		return nil, err
	}
	return &HostMemory{Offer: Offer{Place: place, Bytes: bytes, FileRef: fileRef}, file: file}, nil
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
	if err := offer.verify(offer.Bytes); err != nil {
		return nil, err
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
