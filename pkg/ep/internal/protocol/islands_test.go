package protocol

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func drawIslands(draw *rand.Rand) []int {
	of := []int{0}
	for range draw.IntN(70) {
		of = append(of, draw.IntN(min(slices.Max(of)+2, 1+draw.IntN(9))))
	}
	return of
}

func TestRanksAgreeOnTheirForwardersAndShareThemEvenly(t *testing.T) {
	draw := rand.New(rand.NewPCG(5, 6))
	for range 40 {
		of := drawIslands(draw)
		var maps []*Islands
		for rank := range of {
			maps = append(maps, MapIslands(rank, of))
		}
		for rank, m := range maps {
			require.Equal(t, rank, m.OwnForwarders[of[rank]])
			require.InDelta(t, m.MostReturnRegions(), len(m.ForwardedRanks), 1)
			for other, theirs := range maps {
				require.Equal(t, m.Count() > 1 && m.OwnForwarders[of[other]] == other, slices.Contains(theirs.ForwardedRanks, rank))
			}
			others := slices.DeleteFunc(slices.Clone(m.ForwardedRanks), func(forwardedRank int) bool { return forwardedRank == rank })
			for i, forwardedRank := range others {
				require.Equal(t, i+1, m.ReturnRegions[forwardedRank])
			}
		}
	}
}

func TestEqualHostsKeepToTheirRails(t *testing.T) {
	assert.Equal(t, []int{1, 4, 7}, MapIslands(4, []int{0, 0, 0, 1, 1, 1, 2, 2, 2}).OwnForwarders)
}

func TestWhatIsEnoughForOneHostIsEnoughForForwarders(t *testing.T) {
	draw := rand.New(rand.NewPCG(7, 8))
	for range 2000 {
		m := MapIslands(0, drawIslands(draw))
		s := Shape{Ranks: len(m.Of), Capacity: 1 + draw.IntN(500), Hidden: 128 * (1 + draw.IntN(64)), TopK: MaxTopK}
		s.Experts = s.Ranks * (1 + draw.IntN(8))
		padded := Partials{Padded: true}
		_, dispatch := Areas{}.DispatchSlots(s, Plain.Row(s.Hidden), true)
		_, combine := Areas{}.CombineSlots(s, padded, 1)
		a := AreasOf(max(dispatch.MemoryBytes(), combine.MemoryBytes()) * m.Growth(0))
		l, needs := a.CombineSlots(s, padded, m.MostReturnRegions())
		require.LessOrEqual(t, needs.SignalBytes, l.RowsAt)
		require.LessOrEqual(t, l.RowsAt+needs.RowBytes, a.AreaBytes)
	}
}
