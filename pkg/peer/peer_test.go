package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/topology"
)

func at(host, process, gpu string) Offer {
	return Offer{Place: topology.Place{Host: host, Process: process, GPU: gpu}}
}

func TestChooseTransport(t *testing.T) {
	between := func(_, to string) topology.Link {
		return map[string]topology.Link{"near": topology.NVLink, "far": topology.NoAccess, "hidden": topology.Unknown}[to]
	}
	for _, example := range []struct {
		first, second Offer
		want          Transport
		problem       string
	}{
		{at("h", "p", ""), at("h", "q", ""), SharedMemory, ""},
		{at("h", "p", "gpu"), at("h", "p", "near"), Pointers, ""},
		{at("h", "p", "gpu"), at("h", "q", "near"), CUDAIPC, ""},
		{at("h", "p", "gpu"), at("h", "q", "hidden"), CUDAIPC, ""},
		{at("h", "p", "gpu"), at("h", "q", "far"), "", "rank 0 (gpu) and rank 1 (far) have no peer access"},
		{at("h", "p", "gpu"), at("h", "q", ""), "", "same kind of device"},
		{at("h", "p", ""), at("i", "q", ""), "", "rank 1 is on host i and rank 0 on host h"},
	} {
		transport, err := ChooseTransport([]Offer{example.first, example.second}, between)
		assert.Equal(t, example.want, transport)
		if example.problem == "" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, example.problem)
		}
	}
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
