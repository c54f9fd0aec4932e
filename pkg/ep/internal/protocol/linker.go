package protocol

import (
	"moego/pkg/peer"
	"moego/pkg/topology"
)

// Linker is the part of a Device that joins its memory to the local peers'. Its methods are called in this order.
type Linker interface {
	// Export is for a rank that has local peers in other processes.
	Export()
	Offer() peer.Offer
	// Attach maps the local peers' memory, and writes a word to each. A link that fails is left for CheckLinks.
	Attach(offers []peer.Offer) error
	// CheckLinks comes once all the ranks have attached. It leaves the memory zeroed.
	CheckLinks() ([]topology.FailedLink, error)
}
