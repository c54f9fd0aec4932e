package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/topology"
)

const lostWrite = "a test write did not arrive"

// attachHosts lets a test change the offers that rank 0 gets.
func attachHosts(t *testing.T, ranks int, change func(offers []Offer)) (memories []*HostMemory) {
	t.Helper()
	var offers []Offer
	for range ranks {
		memory, err := NewHostMemory(4096)
		require.NoError(t, err)
		t.Cleanup(func() { _ = memory.Close() }) // some tests close it themselves
		memories, offers = append(memories, memory), append(offers, memory.Offer)
	}
	for rank := ranks - 1; rank >= 0; rank-- {
		if rank == 0 {
			change(offers)
		}
		require.NoError(t, memories[rank].Attach(rank, offers))
	}
	return memories
}

func TestHostMemoryIsZeroedAfterTheCheckAndOutlivesItsOwner(t *testing.T) {
	memories := attachHosts(t, 2, func([]Offer) {})
	for rank, memory := range memories {
		assert.Empty(t, memory.CheckLinks())
		assert.Equal(t, make([]byte, 4096), memory.Ranks[rank])
	}
	memories[0].Ranks[0][100] = 7
	require.NoError(t, memories[0].Close())
	assert.EqualValues(t, 7, memories[1].Ranks[0][100])
}

func TestAStaleOfferFailsOnlyItsLink(t *testing.T) {
	memories := attachHosts(t, 3, func(offers []Offer) { offers[1].Inode++ })
	failed := memories[0].CheckLinks()
	require.Len(t, failed, 1)
	assert.Equal(t, []int{0, 1}, []int{failed[0].Writer, failed[0].Owner})
	assert.Contains(t, failed[0].Cause, "is another file here")
	assert.Empty(t, memories[2].CheckLinks())
}

func TestWritesThatReachTheWrongRankDoNotCount(t *testing.T) {
	memories := attachHosts(t, 3, func(offers []Offer) { offers[1], offers[2] = offers[2], offers[1] })
	assert.Empty(t, memories[0].CheckLinks())
	for _, owner := range []int{1, 2} {
		assert.Equal(t, []topology.FailedLink{{Writer: 0, Owner: owner, Cause: lostWrite}}, memories[owner].CheckLinks())
	}
}
