package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"moego/pkg/topology"
)

func at(process, gpu string) Offer {
	return Offer{Place: topology.Place{Process: process, GPU: gpu}}
}

func TestTheTransportFollowsFromTheDeviceAndTheProcesses(t *testing.T) {
	assert.Equal(t, SharedMemory, TransportOf([]Offer{at("p", ""), at("q", "")}))
	assert.Equal(t, Pointers, TransportOf([]Offer{at("p", "gpu"), at("p", "other")}))
	assert.Equal(t, CUDAIPC, TransportOf([]Offer{at("p", "gpu"), at("p", "gpu"), at("q", "gpu")}))
}
