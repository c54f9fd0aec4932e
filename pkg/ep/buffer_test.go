package ep

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

func TestKernelsCompileCleanly(t *testing.T) {
	jittest.CompilesCleanly(t, program)
	jittest.CompilesCleanly(t, normalProgram)
	jittest.CompilesCleanly(t, relayProgram)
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

func connect(t *testing.T, s Shape) (buffers []*Buffer) {
	var offers []Offer
	for rank := range s.Ranks {
		b, err := NewBuffer(Config{Rank: rank, Ranks: s.Ranks, Device: tensor.CPU, Bytes: s.MemoryBytes(BF16), Timeout: time.Minute})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, b.Close()) })
		buffers, offers = append(buffers, b), append(offers, b.Offer())
	}
	for _, b := range buffers {
		require.NoError(t, b.Attach(offers))
	}
	return buffers
}

func TestTokensCrossRanksWhileTheTagsWrapAround(t *testing.T) {
	s := Shape{Ranks: 2, Capacity: 1, Hidden: 128, Experts: 2, TopK: 1, Tokens: 1}
	buffers := connect(t, s)
	for _, b := range buffers {
		b.backend.(*cpuBackend).stateOf(b.Rank).calls[0] = 1<<48 - 2
	}
	for step := range uint16(4) {
		rows := [2][]uint16{make([]uint16, 256), make([]uint16, 256)}
		for rank, b := range buffers {
			tokens := Tokens{
				X:       tensor.Of("x", slices.Repeat([]uint16{10*step + uint16(rank)}, 128), tensor.BFloat16, 1, 128),
				TopKIdx: tensor.Of("topk_idx", []int64{int64(1 - rank)}, tensor.Int64, 1, 1), Capacity: 1, Experts: 2,
			}
			_, err := b.Dispatch(&tokens, &Delivery{
				Rows:         tensor.Of("rows", rows[rank], tensor.BFloat16, 1, 2, 128),
				Counts:       tensor.Of("counts", make([]int32, 1), tensor.Int32, 1),
				SourceTokens: tensor.Of("sources", make([]int32, 2), tensor.Int32, 1, 2),
				Runs:         tensor.Of("runs", make([]int64, 2), tensor.Int64, 1, 2),
				Routes:       tensor.Of("routes", make([]int32, s.RouteWords()), tensor.Int32, s.RouteWords()),
			}, 0, true)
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
