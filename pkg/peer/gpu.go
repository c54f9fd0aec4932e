package peer

import (
	"errors"
	"fmt"
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/topology"
)

// GPUMemory is memory for GPU ranks: mapped by CUDA IPC between processes, and used as it is inside one.
// Its functions must run inside the device's SetUp.
type GPUMemory struct {
	Offer    Offer
	Ranks    []uint64 // every rank's address, after Attach
	device   *cuda.Device
	borrowed []cuda.Memory
	imported []cuda.Memory
}

// allocations counts the ranks of this process that use each allocation, so that the last of them frees it.
var allocations = struct {
	sync.Mutex
	live map[cuda.Memory]*allocation
}{live: map[cuda.Memory]*allocation{}}

type allocation struct {
	device *cuda.Device
	users  int
}

// NewGPUMemory allocates this rank's zeroed memory.
func NewGPUMemory(device *cuda.Device, bytes int) (*GPUMemory, error) {
	place, err := topology.Here(device.UUID)
	if err != nil {
		return nil, err
	}
	address, err := cuda.Allocate(bytes)
	if err != nil {
		return nil, err
	}
	handle, err := address.Export()
	if err != nil {
		return nil, errors.Join(err, address.Free())
	}
	allocations.Lock()
	defer allocations.Unlock()
	allocations.live[address] = &allocation{device: device, users: 1}
	offer := Offer{Place: place, Bytes: bytes, Address: address, IPC: handle}
	return &GPUMemory{Offer: offer, device: device, borrowed: []cuda.Memory{address}}, nil
}

// Attach maps every rank's memory. A zero offer stands for a rank out of reach, whose address is 0.
func (m *GPUMemory) Attach(offers []Offer) error {
	for rank, offer := range offers {
		address := offer.Address
		var err error
		switch {
		case offer == Offer{}:
		case offer.Process == m.Offer.Process:
			err = m.borrow(address)
		default:
			if address, err = cuda.Import(offer.IPC); err == nil {
				m.imported = append(m.imported, address)
			}
		}
		if err != nil {
			return fmt.Errorf("reaching the memory of rank %d on %s: %w", rank, offer.GPU, err)
		}
		m.Ranks = append(m.Ranks, uint64(address))
	}
	return nil
}

func (m *GPUMemory) borrow(address cuda.Memory) error {
	allocations.Lock()
	defer allocations.Unlock()
	theirs := allocations.live[address]
	if theirs == nil {
		return errors.New("it has been freed")
	}
	theirs.users++
	m.borrowed = append(m.borrowed, address)
	if theirs.device != m.device {
		return cuda.EnablePeerAccess(theirs.device)
	}
	return nil
}

// Close waits for no peer. Those in other processes keep their mappings, as they do when this process dies.
func (m *GPUMemory) Close() (err error) {
	for _, address := range m.imported {
		err = errors.Join(err, address.Unmap())
	}
	allocations.Lock()
	defer allocations.Unlock()
	for _, address := range m.borrowed {
		theirs := allocations.live[address]
		theirs.users--
		if theirs.users == 0 {
			delete(allocations.live, address)
			err = errors.Join(err, theirs.device.Do(address.Free))
		}
	}
	m.Ranks, m.borrowed, m.imported = nil, nil, nil
	return err
}
