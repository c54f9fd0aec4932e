package gemm

import (
	"math"

	"moego/pkg/tensor"
)

// CostModel predicts a kernel's time from what limits it. Times are in nanoseconds.
type CostModel struct {
	Launch          float64
	Tensor          float64 // per cycle of the tensor core
	Handover        float64 // from one stage's last sum to the next one's first product
	ColumnScaleDrag float64 // the factor by which a scale for each column slows the multiplying
	LoadLatency     float64 // of a stage
	SMByte          float64 // per byte into one SM
	L2Byte          float64 // per byte out of L2, which all SMs share
	MemoryByte      float64
	StreamedByte    float64 // instead, in the opening of a kernel that streams its weights
	TileStart       float64
	StagedColumn    float64 // to store one column of a slab
	DirectColumn    float64
	SwappedRow      float64
	Cluster         float64 // to launch in clusters and keep their blocks in step, per tile
	SharedSMSaved   float64 // when the next kernel fits beside this one
}

// H100 was fitted to that card's times by tests/tuning, on the problems that the catalogue was chosen for.
var H100 = CostModel{
	Launch: 2590, Tensor: 0.673, Handover: 80.9, ColumnScaleDrag: 1.44, LoadLatency: 689,
	SMByte: 0.0086, L2Byte: 0.0000908, MemoryByte: 0.000368, StreamedByte: 0.000343, TileStart: 277,
	StagedColumn: 3.99, DirectColumn: 2.67, SwappedRow: 3.99, Cluster: 164, SharedSMSaved: 617,
}

// Streaming saves no more time in a long kernel than in a short one, and there small tiles lose a few percent by reading
// A from L2 so often. That is too little for the fit to see, so these two are set by the choices that they lead to.
const (
	openingBytes  = 150e6 // of weights, after which a kernel counts as long
	smallTileDrag = 0.08  // the share of L2's time for A that memory then loses
)

// slowest is a rounded maximum: limits that are close to each other also get in each other's way.
func slowest(times ...float64) float64 {
	sum := 0.0
	for _, time := range times {
		time *= time
		time *= time
		sum += time * time
	}
	return math.Sqrt(math.Sqrt(math.Sqrt(sum)))
}

// grouping is the mean over a workload's groups of what their rows amount to under a tile.
type grouping struct {
	rows, rowUnits, rowTiles, slabs float64
	rowUnitsDeviation               float64
}

// Groups' sizes are known only roughly, so a tile must not be chosen for fitting one size exactly.
// These are samples in units of a deviation: a fifth of the size, or more for a small group, where chance counts more.
var knownSize, roughSize = []float64{0}, []float64{-1.4, -0.85, -0.3, 0.3, 0.85, 1.4}

// A layer ends when its busiest rank does, so waves are counted for loads from the expected one up.
var heavyLoad = []float64{0, 0.4, 0.8}

func groupingOf(t Tile, w Workload, rows int) (g grouping) {
	unitRows, _ := t.unit()
	spread := roughSize
	if w.Form.hasWholeRows() {
		spread = knownSize
	}
	share, squares := 1/float64(len(spread)), 0.0
	deviation := max(float64(rows)/5, 2*math.Sqrt(float64(rows)))
	for _, deviations := range spread {
		sample := max(1, rows+int(deviations*deviation))
		units := float64(tensor.CeilDiv(sample, unitRows))
		g.rows += share * float64(sample)
		g.rowUnits += share * units
		g.rowTiles += share * float64(tensor.CeilDiv(sample, t.Rows))
		g.slabs += share * float64(tensor.CeilDiv(sample, min(t.Rows, slabRows)))
		squares += share * units * units
	}
	g.rowUnitsDeviation = math.Sqrt(max(0, squares-g.rowUnits*g.rowUnits))
	return g
}

// tileTime is the time that an SM takes over one tile if the other SMs leave it the memory system.
func (c *CostModel) tileTime(k Kernel, depth int, rows, slabs float64) float64 {
	columns, width := float64(k.Columns), float64(k.width())
	if k.Swapped {
		slabs = columns / slabRows
	}
	if k.SplitsColumns {
		slabs *= 2 // each half counts as one
	}
	ownSlabs := max(1, slabs/float64(k.warpgroups()))
	// A narrow wgmma waits for shared memory rather than for its multipliers.
	multiply, between := c.Tensor*max(2*width, slabRows+width), 0.0
	if k.FP8 {
		between = c.Handover / float64(k.StageBlocks)
	}
	if k.BRowScales || k.Swapped {
		multiply *= c.ColumnScaleDrag
	}
	load := c.SMByte * (rows + columns) * blockBytes
	block := slowest(slabs*multiply, ownSlabs*(multiply+between), load, c.LoadLatency/float64((k.Stages-1)*k.StageBlocks))

	store, fixed := c.DirectColumn*min(1, rows/slabRows), c.TileStart
	if k.StagedStore && rows >= warpRows {
		store = c.StagedColumn
	}
	if k.Multicast != NoMulticast {
		fixed += c.Cluster
	}
	if k.Swapped {
		store = c.SwappedRow
	}
	return float64(tensor.CeilDiv(depth, k.blockDepth()))*block + fixed + store*width*ownSlabs*float64(k.OutputBytes/2)
}

// Time predicts the time for groups of about this many rows.
func (c *CostModel) Time(k Kernel, w Workload, rows int) float64 {
	w.K *= k.passes()
	g := groupingOf(k.Tile, w, rows)
	_, unitColumns := k.unit()
	groups, n, rowBytes := float64(w.Groups), float64(w.N), float64(w.K*blockBytes/k.blockDepth())
	columnUnits, clusters := float64(tensor.CeilDiv(w.N, unitColumns)), float64(w.Limits.SMs/k.clusterBlocks())
	units := groups * g.rowUnits * columnUnits

	// Units run in waves, each held to the rates that the SMs share. The last lasts as long as its tallest tile.
	perByte, opening := c.MemoryByte, min(1, openingBytes/(groups*n*rowBytes))
	if k.streams(w.Form, rows) {
		perByte += opening * (c.StreamedByte - c.MemoryByte)
	}
	memory := perByte * groups * ((g.rows+n)*rowBytes + float64(k.OutputBytes)*g.rows*n) / units
	l2OfA := c.L2Byte * g.rows / g.rowUnits * rowBytes
	l2 := l2OfA + c.L2Byte*float64(unitColumns)*rowBytes
	if k.Multicast == MulticastEither { // the units with whole tiles are stacked
		stacked := max(0, 1-1/g.rowUnits)
		l2 += stacked * (l2OfA - c.L2Byte*float64(k.Columns)*rowBytes)
	}
	if k.StageBlocks > 1 { // only the small tiles have several blocks in a stage
		memory += (1 - opening) * smallTileDrag * l2OfA
	}
	perUnit := slowest(memory, l2)
	wholeWave := slowest(c.tileTime(k, w.K, g.rows/g.rowTiles, g.slabs/g.rowTiles), clusters*perUnit)
	tallest := min(rows, k.Rows)
	lastTile := c.tileTime(k, w.K, float64(tallest), float64(tensor.CeilDiv(tallest, slabRows)))

	// With few groups, chance decides whether there is one more wave.
	time, deviation := c.Launch, g.rowUnitsDeviation*math.Sqrt(groups)
	for _, deviations := range heavyLoad {
		likelyUnits := math.Round(groups*g.rowUnits+deviations*deviation) * columnUnits
		earlierWaves := math.Ceil(likelyUnits/clusters-1e-6) - 1
		time += (earlierWaves*wholeWave + slowest(lastTile, (likelyUnits-earlierWaves*clusters)*perUnit)) / float64(len(heavyLoad))
	}
	if k.sharedBytes() <= halfSharedBytes {
		time -= c.SharedSMSaved
	}
	return time
}
