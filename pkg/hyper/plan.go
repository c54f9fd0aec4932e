package hyper

import (
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// Tile is the part of a kernel that can be tuned; tests/tuning/hyper.py times others. None changes a result's bits.
type Tile struct {
	Rows   int // a multiple of 16
	Stages int // at most: there are fewer if they do not fit
}

var tiles = []Tile{{Rows: 16, Stages: 6}, {Rows: 32, Stages: 4}, {Rows: 64, Stages: 3}}

const (
	maxSharedBytes = 99 << 10 // what the smallest GPUs give a block
	maxColumns     = 32       // a wider b takes several tiles, which share a in L2
	warps          = 8
	threads        = 32 * warps
	stepK          = 16 * warps
)

// kernel is everything that is compiled in. M, K and the splits are not.
type kernel struct {
	Tile
	columns int
}

func kernelFor(t Tile, n int) kernel {
	k := kernel{t, tensor.Align(tensor.CeilDiv(n, tensor.CeilDiv(n, maxColumns)), 8)}
	k.Stages = min(k.Stages, maxSharedBytes/k.stageBytes())
	return k
}

// choose picks the kernel that has the busiest SM load the fewest bytes. Short tiles fill more SMs, but each loads all of b.
func choose(m, n, splits, sms int) (best kernel) {
	lowest := 0
	for i, tile := range tiles {
		k := kernelFor(tile, n)
		if bytes := tensor.CeilDiv(k.blocks(m, n, splits), sms) * k.stageBytes(); i == 0 || bytes < lowest {
			best, lowest = k, bytes
		}
	}
	return best
}

func (k kernel) blocks(m, n, splits int) int {
	return splits * tensor.CeilDiv(m, k.Rows) * tensor.CeilDiv(n, k.columns)
}

func (k kernel) stageBytes() int { return stepK * (2*k.Rows + 4*k.columns) }

// sharedBytes is the size of the kernel's Shared, which asserts that the two agree.
func (k kernel) sharedBytes() int {
	return max(k.Stages*k.stageBytes(), 4*warps*k.Rows*((k.columns|8)+1))
}

func (k kernel) program() jit.Program {
	return jit.Program{File: "hyper/prenorm.cu", Portable: true, Constants: map[string]any{
		"TILE_ROWS": k.Rows, "TILE_COLUMNS": k.columns, "STAGES": k.Stages,
		"THREADS": threads, "STEP_K": stepK, "SPLIT_UNIT": splitUnit,
		"SHARED_BYTES": k.sharedBytes(),
	}, Structs: jit.Structs{"Params": params{}}}
}
