package peer

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/topology"
)

// fetchTimeout is for a peer's process to send a descriptor, which needs nothing of its Python or its GPU.
const fetchTimeout = 10 * time.Second

// GPUMemory is memory for GPU ranks, which lasts until the last rank that uses it has closed or died.
// Its functions must run inside the device's SetUp.
type GPUMemory struct {
	Offer    Offer
	Ranks    []uint64 // every rank's address, after Attach
	device   *cuda.Device
	own      *cuda.SharedMemory
	server   *fileServer // from Export until CheckLinks
	borrowed []uint64    // allocations of this process, its own included
	imported []*cuda.SharedMemory
	links    links
}

// allocations counts the ranks of this process that use each allocation, so that the last of them unmaps it. They share
// one mapping, because CUDA does not promise that running kernels see each other's writes through two addresses.
var allocations = struct {
	sync.Mutex
	last uint64
	live map[uint64]*allocation
}{live: map[uint64]*allocation{}}

type allocation struct {
	memory *cuda.SharedMemory
	device *cuda.Device
	users  int
}

// NewGPUMemory allocates this rank's zeroed memory.
func NewGPUMemory(device *cuda.Device, bytes int) (*GPUMemory, error) {
	place, err := topology.Here(device.UUID)
	if err != nil {
		return nil, err
	}
	own, err := device.AllocateShared(bytes)
	if err != nil {
		return nil, err
	}
	allocations.Lock()
	defer allocations.Unlock()
	allocations.last++
	allocations.live[allocations.last] = &allocation{memory: own, device: device, users: 1}
	offer := Offer{Place: place, Bytes: own.Bytes, Address: own.Address, Allocation: allocations.last}
	return &GPUMemory{Offer: offer, device: device, own: own, borrowed: []uint64{offer.Allocation}}, nil
}

// Export lets other processes map the memory until CheckLinks. If it fails, their links do, and the offer says why.
func (m *GPUMemory) Export() {
	file, err := m.own.Export()
	if err == nil {
		m.server, err = serveFile(file, os.Geteuid())
	}
	if err != nil {
		m.Offer.NoSocket = err.Error()
		return
	}
	m.Offer.Socket = m.server.name
}

func (m *GPUMemory) stopExporting() error {
	server := m.server
	if server == nil {
		return nil
	}
	m.server = nil
	return server.close()
}

// Attach maps every rank's memory, and writes a word to each peer's for CheckLinks. A zero offer stands for a rank out of
// reach. Its address is 0, as is that of a peer whose link fails.
func (m *GPUMemory) Attach(rank int, offers []Offer) error {
	m.links, m.Ranks = linksOf(rank, offers), make([]uint64, len(offers))
	m.Ranks[rank] = uint64(m.own.Address)
	for _, peer := range m.links.peers {
		reach := m.mapExported
		if offers[peer].Process == m.Offer.Process {
			reach = m.borrow
		}
		address, err := reach(offers[peer])
		if err == nil {
			err = (address + cuda.Memory(rank*probeBytes)).Store(probeFor(peer))
		}
		if err != nil {
			m.links.cannotWrite(peer, err)
			continue
		}
		m.Ranks[peer] = uint64(address)
	}
	if err := cuda.Synchronize(); err != nil { // a fault ends the context, so no other transport could serve
		return fmt.Errorf("writing to the memory of ranks %v, which NCCL_P2P_DISABLE=1 avoids: %w", m.links.peers, err)
	}
	return nil
}

func (m *GPUMemory) mapExported(offer Offer) (cuda.Memory, error) {
	if offer.NoSocket != "" {
		return 0, errors.New(offer.NoSocket)
	}
	file, err := fetchFile(offer.Socket, os.Geteuid(), fetchTimeout)
	if err != nil {
		return 0, fmt.Errorf("getting its descriptor over a Unix socket: %w", err)
	}
	memory, err := m.device.Import(file, offer.Bytes)
	_ = file.Close() // nothing was written to it
	if err != nil {
		return 0, err
	}
	m.imported = append(m.imported, memory)
	return memory.Address, nil
}

func (m *GPUMemory) borrow(offer Offer) (cuda.Memory, error) {
	allocations.Lock()
	defer allocations.Unlock()
	theirs := allocations.live[offer.Allocation]
	if theirs == nil {
		return 0, errors.New("it has been freed")
	}
	if theirs.device != m.device {
		if err := theirs.memory.Allow(m.device); err != nil {
			return 0, err
		}
	}
	theirs.users++
	m.borrowed = append(m.borrowed, offer.Allocation)
	return theirs.memory.Address, nil
}

// CheckLinks returns the failed links that this rank knows of, once all have attached. It leaves the memory zeroed.
func (m *GPUMemory) CheckLinks() ([]topology.FailedLink, error) {
	probes := make([]uint32, len(m.Ranks))
	if err := errors.Join(m.stopExporting(), m.own.Address.Load(probes), m.own.Address.Zero(len(probes)*probeBytes)); err != nil {
		return nil, err
	}
	return m.links.check(probes), nil
}

// Close waits for this rank's device, whose work may still use the mappings, but for no peer.
func (m *GPUMemory) Close() error {
	err := errors.Join(m.stopExporting(), cuda.Synchronize())
	for _, memory := range m.imported {
		err = errors.Join(err, memory.Release())
	}
	allocations.Lock()
	defer allocations.Unlock()
	for _, number := range m.borrowed {
		theirs := allocations.live[number]
		theirs.users--
		if theirs.users == 0 {
			delete(allocations.live, number)
			err = errors.Join(err, theirs.device.SetUp(theirs.memory.Release))
		}
	}
	m.Ranks, m.borrowed, m.imported = nil, nil, nil
	return err
}
