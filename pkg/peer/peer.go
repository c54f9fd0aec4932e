// Package peer gives each rank on a host a block of memory that the other ranks can map, and tells them when it has gone.
package peer

import (
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/topology"
)

// Offer is what a rank tells the others so that they can map its memory.
type Offer struct {
	topology.Place
	Bytes int

	FileRef // on the CPU

	// On a GPU.
	Address    cuda.Memory
	Allocation uint64 // its number, for the same process
	Socket     string // for other processes: where to get its file descriptor
	NoSocket   string // or why there is no such place
}

// Transport is the way that ranks reach each other's memory.
type Transport string

// The transports.
const (
	SharedMemory Transport = "shared memory"
	Pointers     Transport = "pointers"
	CUDAIPC      Transport = "CUDA IPC"
)

// TransportOf names the way that the ranks of one island reach each other's memory.
func TransportOf(offers []Offer) Transport {
	switch {
	case offers[0].GPU == "":
		return SharedMemory
	case slices.ContainsFunc(offers, func(offer Offer) bool { return offer.Process != offers[0].Process }):
		return CUDAIPC
	}
	return Pointers
}
