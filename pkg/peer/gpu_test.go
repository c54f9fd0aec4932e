package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
)

func TestGPUMemoryIsZeroedAfterTheCheckAndOutlivesItsOwner(t *testing.T) {
	device, err := cuda.Get(0)
	if err != nil {
		t.Skip(err)
	}
	for _, transport := range []Transport{Pointers, CUDAIPC} {
		require.NoError(t, device.SetUp(func() error { outliveOwner(t, device, transport); return nil }))
		assert.Empty(t, allocations.live)
	}
}

func outliveOwner(t *testing.T, device *cuda.Device, transport Transport) {
	var memories []*GPUMemory
	var offers []Offer
	for _, process := range []string{"first", "second"} {
		memory, err := NewGPUMemory(device, 4096)
		require.NoError(t, err)
		if transport == CUDAIPC {
			memory.Offer.Process = process
			memory.Export()
		}
		memories, offers = append(memories, memory), append(offers, memory.Offer)
	}
	for rank, memory := range memories {
		require.NoError(t, memory.Attach(rank, offers))
	}
	words := make([]uint32, 3)
	for _, memory := range memories {
		failed, err := memory.CheckLinks()
		require.NoError(t, err)
		require.Empty(t, failed)
		assert.Nil(t, memory.server)
	}

	require.NoError(t, (offers[0].Address + 8).Store(7))
	require.NoError(t, memories[0].Close())
	require.NoError(t, cuda.Memory(memories[1].Ranks[0]).Load(words))
	assert.Equal(t, []uint32{0, 0, 7}, words)
	require.NoError(t, memories[1].Close())
}
