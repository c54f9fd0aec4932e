package gemm

import "slices"

// maxStages asks for as many stages as fit. The tiles with fewer leave room on the SM for the next kernel to start.
const maxStages = 32

// Each list holds the few tiles that together came closest to the best of many, over the problems of tests/tuning.
// Of two tiles with the same cost, the planner takes the earlier.
var (
	blockScaleTiles = []Tile{
		{Rows: 16, Columns: 64, Stages: 5, StageBlocks: 2, Swapped: true},
		{Rows: 64, Columns: 16, Stages: maxStages, StageBlocks: 4},
		{Rows: 64, Columns: 32, Stages: maxStages, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: 3, StageBlocks: 2, StagedStore: true},
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2, Multicast: MulticastB},
		{Rows: 128, Columns: 64, Stages: maxStages, StageBlocks: 2, StagedStore: true},
		{Rows: 128, Columns: 64, Stages: maxStages, StageBlocks: 2, StagedStore: true, Multicast: MulticastB},
		{Rows: 128, Columns: 96, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 144, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 160, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
		{Rows: 256, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, SplitsColumns: true},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, SplitsColumns: true, Multicast: MulticastEither},
	}

	rowScaleTiles = []Tile{
		{Rows: 64, Columns: 32, Stages: maxStages, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2},
		{Rows: 64, Columns: 64, Stages: 6, StageBlocks: 1},
		{Rows: 128, Columns: 64, Stages: maxStages, StageBlocks: 2, StagedStore: true},
		{Rows: 128, Columns: 96, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 112, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true},
	}

	bf16Tiles = []Tile{
		{Rows: 64, Columns: 16, Stages: maxStages, StageBlocks: 4},
		{Rows: 64, Columns: 32, Stages: maxStages, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2},
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2, Multicast: MulticastB},
		{Rows: 128, Columns: 64, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastA},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastB},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastB},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastB},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
	}

	// The gated list is the same without staged stores.
	fp4Tiles = []Tile{
		{Rows: 16, Columns: 128, Stages: maxStages, StageBlocks: 2, Swapped: true, StagedStore: true},
		{Rows: 32, Columns: 128, Stages: maxStages, StageBlocks: 2, Swapped: true, StagedStore: true},
		{Rows: 64, Columns: 128, Stages: maxStages, StageBlocks: 2, Swapped: true, StagedStore: true},
		{Rows: 96, Columns: 128, Stages: maxStages, StageBlocks: 2, Swapped: true, StagedStore: true},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 2, Swapped: true, StagedStore: true},
	}
	gatedFP4Tiles = unstaged(fp4Tiles)

	// A gated FP8 tile is as wide as one of the scales that it writes. These two lists have not been swept.
	gatedFP8Tiles = []Tile{
		{Rows: 64, Columns: 128, Stages: maxStages, StageBlocks: 2},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1},
		{Rows: 256, Columns: 128, Stages: maxStages, StageBlocks: 1},
		{Rows: 256, Columns: 128, Stages: maxStages, StageBlocks: 1, Multicast: MulticastA},
	}

	gatedBF16Tiles = []Tile{
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, Multicast: MulticastA},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, Multicast: MulticastB},
	}

	// For a GEMM that has a counter. Over whole FP8 layers other large tiles gained about 1% at most. In BF16 only the
	// gated list has been swept.
	fp8TilesWithCounter = slices.Concat(smallTiles(blockScaleTiles), []Tile{
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, SplitsColumns: true},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, SplitsColumns: true, Multicast: MulticastEither},
	})

	bf16TilesWithCounter = slices.Concat(smallTiles(bf16Tiles), []Tile{
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, StagedStore: true, Multicast: MulticastEither},
	})

	gatedFP8TilesWithCounter = []Tile{
		{Rows: 64, Columns: 128, Stages: maxStages, StageBlocks: 2},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, SplitsColumns: true},
		{Rows: 128, Columns: 256, Stages: maxStages, StageBlocks: 1, SplitsColumns: true, Multicast: MulticastEither},
	}

	gatedBF16TilesWithCounter = []Tile{
		{Rows: 64, Columns: 64, Stages: maxStages, StageBlocks: 2},
		{Rows: 128, Columns: 128, Stages: maxStages, StageBlocks: 1, Multicast: MulticastEither},
		{Rows: 128, Columns: 192, Stages: maxStages, StageBlocks: 1, Multicast: MulticastEither},
	}
)

// smallTiles are those that have several blocks in a stage.
func smallTiles(tiles []Tile) []Tile {
	return slices.DeleteFunc(slices.Clone(tiles), func(t Tile) bool { return t.StageBlocks == 1 })
}

func unstaged(tiles []Tile) []Tile {
	tiles = slices.Clone(tiles)
	for i := range tiles {
		tiles[i].StagedStore = false
	}
	return tiles
}

// Tiles is every tile that the planner can choose for the format.
func (f Format) Tiles() []Tile {
	switch {
	case f.Portable && f.Gated:
		return portableTiles[2:]
	case f.Portable:
		return portableTiles
	case f.FP4 && f.Gated:
		return gatedFP4Tiles
	case f.FP4:
		return fp4Tiles
	case f.BRowScales:
		return rowScaleTiles
	case f.HasCounter && f.Gated && f.FP8:
		return gatedFP8TilesWithCounter
	case f.HasCounter && f.Gated:
		return gatedBF16TilesWithCounter
	case f.HasCounter && f.FP8:
		return fp8TilesWithCounter
	case f.HasCounter:
		return bf16TilesWithCounter
	case f.Gated && f.FP8:
		return gatedFP8Tiles
	case f.Gated:
		return gatedBF16Tiles
	case !f.FP8:
		return bf16Tiles
	}
	return blockScaleTiles
}
