package peer

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"moego/pkg/topology"
)

// HostMemory is shared memory for CPU ranks: an anonymous file, which peers open through /proc.
type HostMemory struct {
	Offer Offer
	Ranks [][]byte // every rank's memory, after Attach
	file  *os.File
	links links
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

// Attach maps every rank's memory, and writes a word to each peer's for CheckLinks. A zero offer stands for a rank out of
// reach. Its memory is nil, as is that of a peer whose link fails.
func (m *HostMemory) Attach(rank int, offers []Offer) (err error) {
	m.links, m.Ranks = linksOf(rank, offers), make([][]byte, len(offers))
	if m.Ranks[rank], err = mapShared(m.file, m.Offer.Bytes); err != nil {
		return fmt.Errorf("mapping this rank's shared memory: %w", err)
	}
	for _, peer := range m.links.peers {
		memory, err := mapOffer(offers[peer])
		if err != nil {
			m.links.cannotWrite(peer, fmt.Errorf("%w; ranks must run as the same user and in the same process namespace", err))
			continue
		}
		m.Ranks[peer] = memory
		atomic.StoreUint32(&m.probes(peer)[rank], probeFor(peer))
	}
	return nil
}

func (m *HostMemory) probes(owner int) []uint32 {
	return unsafe.Slice((*uint32)(unsafe.Pointer(&m.Ranks[owner][0])), len(m.Ranks))
}

// CheckLinks returns the failed links that this rank knows of, once all have attached. It leaves the memory zeroed.
func (m *HostMemory) CheckLinks() []topology.FailedLink {
	probes := m.probes(m.links.rank)
	defer clear(probes)
	return m.links.check(probes)
}

func mapShared(file *os.File, bytes int) ([]byte, error) {
	return unix.Mmap(int(file.Fd()), 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func mapOffer(offer Offer) (memory []byte, err error) {
	if err := offer.verify(offer.Bytes); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(offer.File, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	return mapShared(file, offer.Bytes)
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
