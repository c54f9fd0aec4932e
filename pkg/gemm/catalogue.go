package gemm

// Each list holds the few tiles that together came closest to the best of many, over the shapes of tests/tuning.
// No sweep of shapes compiles more kernels than its format's list has.
var (
	blockScaleTiles = []Tile{
		{Rows: 16, Columns: 64, Stages: 5, StageBlocks: 2, Swapped: true},
		{Rows: 64, Columns: 16, Stages: 5, StageBlocks: 4},
		{Rows: 64, Columns: 32, Stages: 4, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: 3, StageBlocks: 2},
		{Rows: 64, Columns: 64, Stages: 6, StageBlocks: 2, Multicast: MulticastB},
		{Rows: 64, Columns: 128, Stages: 8, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 64, Stages: 8, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 128, Stages: 5, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 160, Stages: 5, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 192, Stages: 4, StageBlocks: 1, StagedStore: true, Multicast: MulticastA},
		{Rows: 256, Columns: 128, Stages: 3, StageBlocks: 1, StagedStore: true},
	}

	rowScaleTiles = []Tile{
		{Rows: 64, Columns: 32, Stages: 4, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: 6, StageBlocks: 1},
		{Rows: 128, Columns: 128, Stages: 5, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 128, Stages: 5, StageBlocks: 1, StagedStore: true, Multicast: MulticastA},
	}

	bf16Tiles = []Tile{
		{Rows: 64, Columns: 32, Stages: 4, StageBlocks: 4},
		{Rows: 64, Columns: 64, Stages: 6, StageBlocks: 1},
		{Rows: 128, Columns: 128, Stages: 6, StageBlocks: 1, StagedStore: true},
		{Rows: 128, Columns: 256, Stages: 3, StageBlocks: 1, StagedStore: true, Multicast: MulticastB},
		{Rows: 256, Columns: 128, Stages: 3, StageBlocks: 1, StagedStore: true, Multicast: MulticastA},
	}
)

// Tiles is every tile that the planner can choose for the format.
func (f Format) Tiles() []Tile {
	switch {
	case !f.FP8:
		return bf16Tiles
	case f.BRowScales:
		return rowScaleTiles
	}
	return blockScaleTiles
}
