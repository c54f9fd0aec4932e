package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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

func TestHostMemoryOutlivesItsOwner(t *testing.T) {
	owner, err := NewHostMemory(4096)
	require.NoError(t, err)
	other, err := NewHostMemory(4096)
	require.NoError(t, err)
	offers := []Offer{owner.Offer, other.Offer}
	require.NoError(t, owner.Attach(offers))
	require.NoError(t, other.Attach(offers))
	owner.Ranks[0][100] = 7
	require.NoError(t, owner.Close())
	assert.EqualValues(t, 7, other.Ranks[0][100])

	stale := other.Offer
	stale.Inode++
	require.ErrorContains(t, other.Attach([]Offer{stale}), "is another file here")
	require.NoError(t, other.Close())
}
