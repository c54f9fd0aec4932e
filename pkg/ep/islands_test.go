package ep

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
		var maps []*islands
		for rank := range of {
			maps = append(maps, mapIslands(rank, of))
		}
		for rank, m := range maps {
			require.Equal(t, rank, m.ownForwarders[of[rank]])
			require.InDelta(t, m.mostReturnRegions(), len(m.forwardedRanks), 1)
			for other, theirs := range maps {
				require.Equal(t, m.ownForwarders[of[other]] == other, slices.Contains(theirs.forwardedRanks, rank))
			}
			others := slices.DeleteFunc(slices.Clone(m.forwardedRanks), func(forwardedRank int) bool { return forwardedRank == rank })
			for i, forwardedRank := range others {
				require.Equal(t, i+1, m.returnRegions[forwardedRank])
			}
		}
	}
}

func TestEqualHostsKeepToTheirRails(t *testing.T) {
	assert.Equal(t, []int{1, 4, 7}, mapIslands(4, []int{0, 0, 0, 1, 1, 1, 2, 2, 2}).ownForwarders)
}

func TestWhatIsEnoughForOneHostIsEnoughForForwarders(t *testing.T) {
	draw := rand.New(rand.NewPCG(7, 8))
	for range 2000 {
		m := mapIslands(0, drawIslands(draw))
		s := Shape{Ranks: len(m.of), Capacity: 1 + draw.IntN(500), Hidden: 128 * (1 + draw.IntN(64)), TopK: MaxTopK}
		s.Experts = s.Ranks * (1 + draw.IntN(8))
		a := areasOf(s.MemoryBytes(BF16) * m.growth(0))
		l, needed := a.combineLayout(s, m.mostReturnRegions())
		require.LessOrEqual(t, needed.signalBytes, l.rowsAt)
		require.LessOrEqual(t, l.rowsAt+needed.rowBytes, a.areaBytes)
	}
}
