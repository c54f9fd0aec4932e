// Package peer gives each rank on a host a block of memory that the other ranks can map, and tells them when it has gone.
package peer

import (
	"fmt"

	"moego/pkg/cuda"
	"moego/pkg/topology"
)

// Offer is what a rank tells the others so that they can map its memory.
type Offer struct {
	topology.Place
	Bytes int

	File  string // on the CPU: the fields of a Sign
	Inode uint64

	Address cuda.Memory // on a GPU, for the same process
	IPC     cuda.IPCHandle
}

// Transport is the way that ranks reach each other's memory.
type Transport string

// The transports.
const (
	SharedMemory Transport = "shared memory"
	Pointers     Transport = "pointers"
	CUDAIPC      Transport = "CUDA IPC"
)

// ChooseTransport picks a transport for ranks, or says why there is none. Given the same links, all ranks agree.
func ChooseTransport(offers []Offer, between func(from, to string) topology.Link) (Transport, error) {
	first, transport := offers[0], Pointers
	for rank, offer := range offers {
		switch {
		case offer.Host != first.Host:
			return "", fmt.Errorf("rank %d is on host %s and rank 0 on host %s, but all ranks must be on one host",
				rank, offer.Host, first.Host)
		case (offer.GPU == "") != (first.GPU == ""):
			return "", fmt.Errorf("of ranks 0 and %d one has its buffer on a GPU and one on the CPU, but all must "+
				"use the same kind of device", rank)
		case offer.Process != first.Process:
			transport = CUDAIPC
		}
	}
	if first.GPU == "" {
		return SharedMemory, nil
	}
	// An unknown link gets its chance: mapping the memory fails cleanly if there is no access.
	for rank, offer := range offers {
		for earlier, other := range offers[:rank] {
			if between(other.GPU, offer.GPU) == topology.NoAccess {
				return "", fmt.Errorf("the GPUs of rank %d (%s) and rank %d (%s) have no peer access, but all ranks "+
					"must be able to write each other's memory", earlier, other.GPU, rank, offer.GPU)
			}
		}
	}
	return transport, nil
}
