package ep

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

func TestKernelsCompileCleanly(t *testing.T) {
	for _, program := range []jit.Program{program, maskingProgram, normalProgram, internodeProgram, elasticProgram, elasticInternodeProgram} {
		t.Run(program.File, func(t *testing.T) {
			t.Parallel()
			assert.True(t, program.Portable)
			jittest.CompilesCleanly(t, program)
		})
	}
}

func TestCallsStayInsideTheMemoryThatTheyAskFor(t *testing.T) {
	draw := rand.New(rand.NewPCG(3, 4))
	for range 5000 {
		s := Shape{Ranks: 1 + draw.IntN(16), Capacity: 1 + draw.IntN(5000), Hidden: 64 * (1 + draw.IntN(256)), TopK: 1 + draw.IntN(32)}
		s.Experts = s.Ranks * (1 + draw.IntN(64))
		format := Format(draw.IntN(len(formatNames)))
		bytes := s.MemoryBytes(format) + draw.IntN(5000)
		a := areasOf(bytes)
		require.LessOrEqual(t, a.start(1, 0)+a.areaBytes, bytes)

		l, _ := a.dispatchLayout(s, format)
		require.LessOrEqual(t, l.flagsAt+8*s.ExpertRows()*s.parts(), l.rowsAt)
		require.LessOrEqual(t, l.rowsAt+s.ExpertRows()*l.rowBytes, a.areaBytes)
		require.Zero(t, (a.start(1, 0)|l.rowsAt|l.rowBytes)%16)

		l, _ = a.combineLayout(s, 1)
		slots := s.returnSlot(s.Capacity-1, s.TopK-1, s.Experts-1) + 1
		require.LessOrEqual(t, l.flagsAt+8*slots*s.parts(), l.rowsAt)
		require.LessOrEqual(t, l.rowsAt+slots*l.rowBytes, a.areaBytes)
	}
}

var oneToken = Shape{Ranks: 2, Capacity: 1, Hidden: 128, Experts: 2, TopK: 1, Tokens: 1}

func connect(t *testing.T, shrinks bool) (buffers []*Buffer) {
	site, err := Locate(tensor.CPU)
	require.NoError(t, err)
	var offers []Offer
	for rank := range oneToken.Ranks {
		b, err := NewBuffer(Config{
			Rank: rank, Ranks: oneToken.Ranks, Device: tensor.CPU, Bytes: oneToken.MemoryBytes(BF16), Timeout: time.Minute, Shrinks: shrinks,
		}, slices.Repeat([]topology.Site{site}, oneToken.Ranks))
		require.NoError(t, err)
		t.Cleanup(func() { _ = b.Close() }) // some tests close it themselves
		buffers, offers = append(buffers, b), append(offers, b.Offer())
	}
	for _, b := range buffers {
		require.NoError(t, b.Attach(offers))
	}
	return buffers
}

// sendAcross sends a row of one value to the other rank. It returns where this rank's rows and their count will be.
func sendAcross(b *Buffer, value uint16) (rows []uint16, count []int32, err error) {
	rows, count = make([]uint16, 256), make([]int32, 1)
	_, err = b.Dispatch(&Tokens{
		X:       tensor.Of("x", slices.Repeat([]uint16{value}, 128), tensor.BFloat16, 1, 128),
		TopKIdx: tensor.Of("topk_idx", []int64{int64(1 - b.Rank)}, tensor.Int64, 1, 1), Capacity: 1, Experts: 2,
	}, &Delivery{
		Rows:         tensor.Of("rows", rows, tensor.BFloat16, 1, 2, 128),
		Counts:       tensor.Of("counts", count, tensor.Int32, 1),
		SourceTokens: tensor.Of("sources", make([]int32, 2), tensor.Int32, 1, 2),
		Runs:         tensor.Of("runs", make([]int64, 2), tensor.Int64, 1, 2),
		Routes:       tensor.Of("routes", make([]int32, oneToken.RouteWords()), tensor.Int32, oneToken.RouteWords()),
	}, 0, true)
	return rows, count, err
}

func TestTokensCrossRanksWhileTheTagsWrapAround(t *testing.T) {
	buffers := connect(t, false)
	for _, b := range buffers {
		b.backend.(*cpuBackend).stateOf(b.Rank).calls[0] = 1<<48 - 2
	}
	for step := range uint16(4) {
		var rows [2][]uint16
		for rank, b := range buffers {
			var err error
			rows[rank], _, err = sendAcross(b, 10*step+uint16(rank))
			require.NoError(t, err)
			received, err := b.Receive()
			require.NoError(t, err)
			require.Equal(t, rank == 1, received == Received, "rank 0 must wait for rank 1 to send")
		}
		received, err := buffers[0].Receive()
		require.NoError(t, err)
		require.Equal(t, Received, received)
		assert.Equal(t, [2]uint16{10*step + 1, 10 * step}, [2]uint16{rows[0][127], rows[1][127]})
	}
}

func exchange(b *Buffer, value uint16) (rows []uint16, count []int32, err error) {
	rows, count, err = sendAcross(b, value)
	for progress := Waiting; err == nil && progress == Waiting; {
		progress, err = b.Receive()
	}
	return rows, count, err
}

func TestARankIsMissedOrMaskedOnceItHasClosed(t *testing.T) {
	for _, shrinks := range []bool{false, true} {
		buffers, status := connect(t, shrinks), make([]int32, 2)
		var running sync.WaitGroup
		for _, b := range buffers {
			running.Go(func() {
				for step := range uint16(200) {
					rows, _, err := exchange(b, step)
					assert.True(t, err == nil && rows[0] == step, "step %d: %v", step, err)
				}
			})
			running.Go(func() { assert.NoError(t, b.Synchronize()) })
		}
		running.Wait()
		running.Go(func() { assert.NoError(t, buffers[1].Close()) })
		start := time.Now()
		_, count, err := exchange(buffers[0], 1)
		running.Wait()
		assert.Less(t, time.Since(start), 2*time.Second)
		assert.Zero(t, count[0])

		if view := tensor.Of("status", status, tensor.Int32, 2); shrinks {
			require.NoError(t, errors.Join(err, buffers[0].ReadMask(&view, 0)))
			assert.Equal(t, []int32{0, 1}, status)
		} else {
			var missing *MissingRanksError
			require.ErrorAs(t, err, &missing)
			assert.Equal(t, [2][]int{{1}, nil}, [2][]int{missing.Ranks, missing.Dead})
		}
	}
}
