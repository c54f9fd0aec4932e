package internode

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/ep/internal/cpu"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// backendOver is rank 0 of four, with its clocks started on a transfer.
func backendOver(t *testing.T, pairwise, uneven bool) *Backend {
	config := protocol.Config{Ranks: 4, Device: tensor.CPU, Timeout: time.Minute, Shrinks: pairwise}
	islands := protocol.MapIslands(0, []int{0, 1, 2, 3})
	device, err := cpu.New(config, islands, protocol.Areas{}, protocol.StateBytes)
	require.NoError(t, err)
	r := New(device, &config, islands)
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	r.onGPU = true // whose transfers have no deadline but ours

	var call protocol.Call
	if uneven {
		call.Rings.Depth = 1
	}
	require.NoError(t, r.WatchTransfer(&call, true))
	r.isOverdue()
	return r
}

func TestALocalPeerThatHasEndedCutsATransferShortUnlessItMayJustHaveFinished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, uneven := range []bool{false, true} {
			for _, why := range []peer.Absence{peer.Ended, peer.EndedIdle} {
				r := backendOver(t, false, uneven)
				r.device.Faults().Absences[1].Store(uint64(why))
				assert.False(t, r.isOverdue())
				time.Sleep(time.Second)
				assert.Equal(t, !uneven || why == peer.Ended, r.isOverdue())
				time.Sleep(time.Minute)
				assert.True(t, r.isOverdue())
			}
		}
	})
}

func TestCommunicatorsQueuedBehindAStalledOneGetTimeToMove(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := backendOver(t, true, false)
		time.Sleep(61 * time.Second)
		r.isOverdue()
		assert.Equal(t, []int{1}, protocol.RanksWhere(r.Watch().IsDropped))
		require.NoError(t, r.EndTransfer(2, 0))
		time.Sleep(3 * time.Second)
		r.isOverdue()
		assert.Equal(t, []int{1, 3}, protocol.RanksWhere(r.Watch().IsDropped))
	})
}

func TestRanksThatHaveQueuedTheSameCallGetTheirDummiesTogether(t *testing.T) {
	h := protocol.Headers{Words: make([]int32, 2*4*protocol.HeaderWords(4)), Ranks: 4}
	for rank, kind := range []int32{1, 0, 1} {
		h.From(rank)[0], h.From(rank)[protocol.StampWord] = kind, protocol.Optimistic
	}
	h.To(0)[0] = int32(protocol.RefusalKind)
	assert.Equal(t, []queuedTransfer{{protocol.Signature{1}, []int{0, 2}}, {protocol.Signature{0}, []int{1}}}, pair(h).queued)
}
