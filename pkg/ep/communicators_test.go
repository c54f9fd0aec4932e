package ep

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/peer"
)

// backendOver is rank 0 of four, with its clocks started on a transfer.
func backendOver(pairwise, onGPU, uneven bool) (*internodeBackend, *cpuPacker) {
	packer := &cpuPacker{cpuBackend: &cpuBackend{Config: Config{Ranks: 4, Timeout: time.Minute, Shrinks: pairwise}}}
	r := &internodeBackend{packer: packer, config: &packer.Config, pairwise: pairwise, onGPU: onGPU}
	packer.setTransferID(true, uneven)
	r.checkCommunicators()
	return r, packer
}

func TestALocalPeerThatHasEndedCutsATransferShortUnlessItMayJustHaveFinished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, uneven := range []bool{false, true} {
			for _, why := range []peer.Absence{peer.Ended, peer.EndedIdle} {
				r, packer := backendOver(false, true, uneven)
				packer.record.absences[1].Store(uint64(why))
				assert.False(t, r.checkCommunicators())
				time.Sleep(time.Second)
				assert.Equal(t, !uneven || why == peer.Ended, r.checkCommunicators())
				time.Sleep(time.Minute)
				assert.True(t, r.checkCommunicators())
			}
		}
	})
}

func TestCommunicatorsQueuedBehindAStalledOneGetTimeToMove(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, packer := backendOver(true, true, false)
		time.Sleep(61 * time.Second)
		r.checkCommunicators()
		assert.Equal(t, []int{1}, ranksWhere(r.isDropped))
		require.NoError(t, packer.endTransfer(2, 0))
		time.Sleep(3 * time.Second)
		r.checkCommunicators()
		assert.Equal(t, []int{1, 3}, ranksWhere(r.isDropped))
	})
}
