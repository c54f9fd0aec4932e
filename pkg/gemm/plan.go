package gemm

import (
	"math"
	"sync"
)

// Tiles is every kernel that the planner can choose: the dozen that together came closest to the best of about a
// hundred, over the shapes of tests/tuning. So no sweep of shapes compiles more than these.
var Tiles = []Tile{
	{Rows: 32, Columns: 64, Stages: 4, StageBlocks: 2},
	{Rows: 64, Columns: 16, Stages: 5, StageBlocks: 4},
	{Rows: 64, Columns: 32, Stages: 4, StageBlocks: 4},
	{Rows: 64, Columns: 64, Stages: 3, StageBlocks: 2},
	{Rows: 64, Columns: 64, Stages: 6, StageBlocks: 2, Multicast: MulticastB},
	{Rows: 64, Columns: 128, Stages: 8, StageBlocks: 1, StagedStore: true},
	{Rows: 128, Columns: 64, Stages: 8, StageBlocks: 1, StagedStore: true},
	{Rows: 128, Columns: 128, Stages: 5, StageBlocks: 1, StagedStore: true},
	{Rows: 128, Columns: 160, Stages: 5, StageBlocks: 1, StagedStore: true},
	{Rows: 128, Columns: 192, Stages: 4, StageBlocks: 1, StagedStore: true},
	{Rows: 128, Columns: 192, Stages: 4, StageBlocks: 1, StagedStore: true, Multicast: MulticastA},
	{Rows: 256, Columns: 128, Stages: 3, StageBlocks: 1, StagedStore: true},
}

// Limits is what the user's settings allow a plan. Zero means no limit.
type Limits struct {
	SMs                         int
	RowMultiple, ColumnMultiple int
}

// choose picks the tile with the lowest predicted time. The multiples are a wish, dropped if no tile meets it.
func choose(w Workload, rows int) (best Tile) {
	lowest := math.Inf(1)
	for _, tile := range Tiles {
		if !tile.fits(w.K, w.Limits.SMs) || tile.Rows%max(1, w.Limits.RowMultiple) != 0 || tile.Columns%max(1, w.Limits.ColumnMultiple) != 0 {
			continue
		}
		if time := H100.Time(tile, w, rows); time < lowest {
			best, lowest = tile, time
		}
	}
	if best == (Tile{}) {
		w.Limits = Limits{SMs: w.Limits.SMs}
		return choose(w, rows)
	}
	return best
}

// recentPlans has a fixed size, because engines warm up with every M that there is.
var recentPlans [1021]struct {
	sync.Mutex
	workload Workload
	rows     int
	tile     Tile
}

// plan is choose, remembered.
func plan(w Workload, rows int) Tile {
	recent := &recentPlans[(((w.N*31+w.K)*31+w.Groups)*31+rows)%len(recentPlans)]
	recent.Lock()
	defer recent.Unlock()
	if recent.workload != w || recent.rows != rows {
		recent.workload, recent.rows, recent.tile = w, rows, choose(w, rows)
	}
	return recent.tile
}
