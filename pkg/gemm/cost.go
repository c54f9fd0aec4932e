package gemm

import (
	"math"

	"moego/pkg/tensor"
)

// Workload is what a tile is chosen for, apart from the number of rows.
type Workload struct {
	Form         Form
	Groups, N, K int
	Limits       Limits
}

// CostModel predicts a kernel's time from what limits it. Times are in nanoseconds.
type CostModel struct {
	Launch        float64
	Tensor        float64 // per cycle of the tensor core
	Handover      float64 // from one stage's last sum to the next one's first product
	LoadLatency   float64 // of a stage
	SMByte        float64 // per byte into one SM
	L2Byte        float64 // per byte out of L2, which all SMs share
	MemoryByte    float64
	TileStart     float64
	StagedColumn  float64 // to store one column of a slab
	DirectColumn  float64
	Cluster       float64 // to launch in clusters and keep their blocks in step, per tile
	SharedSMSaved float64 // when the next kernel fits beside this one
}

// H100 was fitted to that card's times by tests/tuning.
var H100 = CostModel{
	Launch: 2450, Tensor: 0.761, Handover: 102, LoadLatency: 701, SMByte: 0.0103, L2Byte: 8.31e-05, MemoryByte: 0.000359,
	TileStart: 126, StagedColumn: 2.69, DirectColumn: 11.7, Cluster: 144, SharedSMSaved: 231,
}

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

// Masked counts are known only roughly, so a tile must not be chosen for fitting one of them exactly.
var spreads = [...][]float64{Dense: {1}, Masked: {0.72, 0.83, 0.94, 1.06, 1.17, 1.28}}

func groupingOf(t Tile, form Form, rows int) (g grouping) {
	unitRows, _ := t.unit()
	share, squares := 1/float64(len(spreads[form])), 0.0
	for _, factor := range spreads[form] {
		sample := max(1, int(float64(rows)*factor))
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
func (c *CostModel) tileTime(t Tile, k int, rows, slabs float64) float64 {
	columns, ownSlabs := float64(t.Columns), max(1, slabs/float64(t.warpgroups()))
	// A narrow wgmma waits for shared memory rather than for its multipliers.
	multiply := c.Tensor * max(2*columns, slabRows+columns)
	serial := ownSlabs * (multiply + c.Handover/float64(t.StageBlocks))
	load := c.SMByte * (rows + columns) * scaleBlock
	block := slowest(slabs*multiply, serial, load, c.LoadLatency/float64((t.Stages-1)*t.StageBlocks))

	store, fixed := c.DirectColumn*min(1, rows/slabRows), c.TileStart
	if t.StagedStore && rows >= warpRows {
		store = c.StagedColumn
	}
	if t.Multicast != NoMulticast {
		fixed += c.Cluster
	}
	return float64(tensor.CeilDiv(k, scaleBlock))*block + fixed + store*columns*ownSlabs
}

// Time predicts the time for groups of about this many rows.
func (c *CostModel) Time(t Tile, w Workload, rows int) float64 {
	g := groupingOf(t, w.Form, rows)
	_, unitColumns := t.unit()
	groups, n, k := float64(w.Groups), float64(w.N), float64(w.K)
	columnUnits, clusters := float64(tensor.CeilDiv(w.N, unitColumns)), float64(w.Limits.SMs/t.clusterBlocks())
	units := groups * g.rowUnits * columnUnits

	// Units run in waves, each held to the rates that the SMs share. The last lasts as long as its tallest tile.
	memory := c.MemoryByte * groups * ((g.rows+n)*k + 2*g.rows*n) / units
	l2 := c.L2Byte * (g.rows/g.rowUnits + float64(unitColumns)) * k
	perUnit := slowest(memory, l2)
	wholeWave := slowest(c.tileTime(t, w.K, g.rows/g.rowTiles, g.slabs/g.rowTiles), clusters*perUnit)
	tallest := min(rows, t.Rows)
	lastTile := c.tileTime(t, w.K, float64(tallest), float64(tensor.CeilDiv(tallest, slabRows)))

	// With few groups, chance decides whether there is one more wave.
	time, deviation := c.Launch, g.rowUnitsDeviation*math.Sqrt(groups)*columnUnits
	for _, likelyUnits := range [...]float64{units - deviation, units, units + deviation} {
		earlierWaves := math.Ceil(likelyUnits/clusters-1e-6) - 1
		time += (earlierWaves*wholeWave + slowest(lastTile, (likelyUnits-earlierWaves*clusters)*perUnit)) / 3
	}
	if t.sharedBytes() <= halfSharedBytes {
		time -= c.SharedSMSaved
	}
	return time
}
