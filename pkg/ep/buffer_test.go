package ep

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

const hidden = 128

// connect builds a buffer on the CPU for each rank, given the name of its host.
func connect(t *testing.T, shrinks bool, hosts ...string) []*Buffer {
	t.Helper()
	return connectWith(t, Config{Bytes: 1 << 18, RingBytes: 1 << 17, Timeout: time.Minute, Shrinks: shrinks}, hosts...)
}

func connectWith(t *testing.T, config Config, hosts ...string) (buffers []*Buffer) {
	t.Helper()
	site, err := Locate(tensor.CPU)
	require.NoError(t, err)
	var sites []topology.Site
	for _, site.Host = range hosts {
		sites = append(sites, site)
	}
	var offers []Offer
	for rank := range sites {
		config.Rank, config.Ranks, config.Device = rank, len(sites), tensor.CPU
		b, err := NewBuffer(config, sites)
		require.NoError(t, err)
		t.Cleanup(func() { _ = b.Close() }) // some tests close it themselves
		buffers, offers = append(buffers, b), append(offers, b.Offer())
	}
	for _, b := range buffers {
		require.NoError(t, b.Attach(offers))
	}
	for _, b := range buffers {
		failed, err := b.CheckLinks()
		require.NoError(t, err)
		require.Empty(t, failed)
	}
	return buffers
}

// allocate leaves rubbish in the memory, as PyTorch may.
func allocate(views ...*tensor.View) {
	for _, v := range views {
		v.Data = unsafe.Pointer(unsafe.SliceData(slices.Repeat([]byte{0x5A}, tensor.Align(v.SpanBytes(), tensor.VectorBytes))))
	}
}

// allocator is all the client that ranks on one host need.
type allocator struct{}

func (allocator) Serve(request *Request) error {
	if request.Need != NeedsOutputs && request.Need != NeedsTime {
		return fmt.Errorf("need %d was not expected", request.Need)
	}
	allocate(request.Tensors...)
	return nil
}

// rowAcross is a dispatch of a row of one value to the other of two ranks.
func rowAcross(b *Buffer, value uint16) *Call {
	return &Call{Operation: Dispatch, Layout: PaddedByExpert, Handle: Handle{Sizes: Sizes{Capacity: 1, Experts: 2}}, In: Rows{
		Values:  tensor.Of("x", slices.Repeat([]uint16{value}, hidden), tensor.BFloat16, 1, hidden),
		TopKIdx: tensor.Of("topk_idx", []int64{int64(1 - b.Rank)}, tensor.Int64, 1, 1),
	}}
}

func firstRowOf(c *Call) []uint16 { return tensor.Elements[uint16](&c.Out.Values)[:hidden] }

func TestTokensCrossRanksWhileTheTagsWrapAround(t *testing.T) {
	buffers := connect(t, false, "a", "a")
	for _, b := range buffers {
		address := b.device.Address() // of a mapping, which the collector does not move
		(*protocol.State)(unsafe.Add(nil, address)).Calls[0] = 1<<48 - 2
	}
	next := func(rank int) Need {
		request, err := buffers[rank].Next(Complete)
		require.NoError(t, err)
		return request.Need
	}
	for step := range uint16(4) {
		var calls [2]*Call
		for rank, b := range buffers {
			calls[rank] = rowAcross(b, 10*step+uint16(rank))
			outputs, err := b.Plan(calls[rank], nil)
			require.NoError(t, err)
			allocate(outputs...)
			require.NoError(t, b.Start(calls[rank]))
			require.Equal(t, []Need{NeedsTime, NeedsNothing}[rank], next(rank), "rank 0 must wait for rank 1 to send")
		}
		require.Equal(t, NeedsNothing, next(0))
		assert.Equal(t, [2]uint16{10*step + 1, 10 * step}, [2]uint16{firstRowOf(calls[0])[hidden-1], firstRowOf(calls[1])[hidden-1]})
	}
}

func TestARankIsMissedOrMaskedOnceItHasClosed(t *testing.T) {
	for _, shrinks := range []bool{false, true} {
		buffers, status := connect(t, shrinks, "a", "a"), make([]int32, 2)
		var running sync.WaitGroup
		for _, b := range buffers {
			running.Go(func() {
				for step := range uint16(200) {
					c := rowAcross(b, step)
					err := b.Run(c, allocator{})
					assert.True(t, err == nil && firstRowOf(c)[0] == step, "step %d: %v", step, err)
				}
			})
			running.Go(func() { assert.NoError(t, b.AwaitDevice()) })
		}
		running.Wait()
		running.Go(func() { assert.NoError(t, buffers[1].Close()) })
		start, c := time.Now(), rowAcross(buffers[0], 1)
		err := buffers[0].Run(c, allocator{})
		running.Wait()
		assert.Less(t, time.Since(start), 2*time.Second)
		assert.Equal(t, []int32{0}, tensor.Elements[int32](&c.Counts))

		if view := tensor.Of("status", status, tensor.Int32, 2); shrinks {
			require.NoError(t, errors.Join(err, buffers[0].EditMask(&MaskEdit{Status: view}, 0)))
			assert.Equal(t, []int32{0, 1}, status)
		} else {
			var missing *MissingRanksError
			require.ErrorAs(t, err, &missing)
			assert.Equal(t, [2][]int{{1}, nil}, [2][]int{missing.Ranks, missing.Dead})
		}
	}
}
