package gemm

import (
	"math"

	"moego/pkg/tensor"
)

// CostModel predicts a kernel's time from what limits it. Times are in nanoseconds.
type CostModel struct {
	Launch          float64
	Tensor          float64 // per cycle of the tensor core
	IdleSMGain      float64 // the share of that which idle SMs save at most, since the others then run at a higher clock
	LoadDrag        float64 // the share of the loads' time that the multiplying loses, to their power and their writes
	BatchGap        float64 // for which the tensor core idles before each FP8 batch
	Handover        float64 // from one stage's last sum to the next one's first product
	Segment         float64 // to promote each run of columns that may have a block scale of its own
	HalvedTileDrag  float64 // the factor by which a halved tile is slower than a low one among others
	ColumnScaleDrag float64 // the factor by which a scale for each column slows the multiplying
	LoadLatency     float64 // of a stage
	LatencyPerLoad  float64 // the share of its loads' time that adds to that
	ShortRingDrag   float64 // the factor by which FP32 stores slow a ring of three blocks, whose loads they hold up
	SMByte          float64 // per byte into one SM
	L2Byte          float64 // per byte out of L2, which all SMs share
	L2StoredByte    float64 // per byte of output into it
	MemoryByte      float64
	StreamedByte    float64 // instead, in the opening of a kernel that streams its weights
	TileStart       float64
	StagedColumn    float64 // to store one column of a subtile
	DirectColumn    float64
	SwappedRow      float64
	Cluster         float64 // to keep a cluster's blocks in step, per tile
	EdgeByte        float64 // per byte of the first stage and of the last tile's output, which nothing overlaps
	Imbalance       float64 // the share of the tiles' differences in time that does not even out between SMs
	SharedSMSaved   float64 // when the next kernel fits beside this one
	Widening        float64 // of a subtile and block of FP4 weights
	WidenedRow      float64 // to multiply that by one row of A, and promote it
	FP4TileRow      float64 // to start and to store such a tile, for each of its rows
}

// H100 was fitted to that card's times by tests/tuning. Segment and HalvedTileDrag were set by hand, from the times of an
// H200, whose SMs are alike. So were the three for FP4, from the times of whole layers.
var H100 = CostModel{
	Launch: 1980, Tensor: 0.547, IdleSMGain: 0.254, LoadDrag: 0.165, BatchGap: 18.3, Handover: 72.8, Segment: 2.5,
	ColumnScaleDrag: 1.43, LoadLatency: 549, LatencyPerLoad: 0.469, ShortRingDrag: 1.18, SMByte: 0.00888,
	L2Byte: 0.0000861, L2StoredByte: 0.00032, MemoryByte: 0.000377, StreamedByte: 0.000319, TileStart: 273,
	StagedColumn: 5.76, DirectColumn: 3.95, SwappedRow: 0.622, Cluster: 165, EdgeByte: 0.0153, Imbalance: 0.507,
	SharedSMSaved: 353, HalvedTileDrag: 1.25, Widening: 150, WidenedRow: 1.65, FP4TileRow: 10,
}

// Streaming saves no more time in a long kernel than in a short one, and there small tiles lose a few percent by reading
// A from L2 so often. That is too little for the fit to see, so these two are set by the choices that they lead to.
const (
	openingBytes  = 150e6 // of weights, after which a kernel counts as long
	smallTileDrag = 0.12  // the share of L2's time for A that memory then loses
)

// For an engine that allocates rows before it knows how many will come.
const (
	allocatedPerUsedRow = 4
	sparseTallTileDrag  = 1.15 // a tile of 256 rows is then up to so much slower than the model says
)

// For a GEMM that has a counter, and several waves. These are set from the times of whole layers.
const (
	claimedTail  = 0.35  // the share of a tile's time for which the SMs wait for the last one, on average
	driftPerRow  = 0.002 // the share of time lost by tiles that do not claim, for each row of a group beyond those below
	rowsInStep   = 32
	severalWaves = 2
)

// A layer ends when its busiest rank does, so waves are counted for loads from the expected one up.
var heavyLoad = []float64{0, 0.4, 0.8}

// Cost is the time for groups of about this many rows. Where that is only a bound, it is the mean of the times for a
// full allocation and for a sparse one.
func (c *CostModel) Cost(k Kernel, w Workload, rows int) float64 {
	timeFor := func(rows int) float64 { return c.time(k, w, rows, likelyGrouping(k.Tile, w, rows)) }
	if !w.MayHaveSpareRows {
		return timeFor(rows)
	}
	cost := math.Sqrt(timeFor(rows) * timeFor(tensor.CeilDiv(rows, allocatedPerUsedRow)))
	if k.Rows > 2*subtileRows && !k.Gated {
		cost *= sparseTallTileDrag
	}
	return cost
}

// TimeOfSizes is the time for groups that were expected to have so many rows, and turn out to have these sizes.
func (c *CostModel) TimeOfSizes(k Kernel, w Workload, rows int, sizes []int) float64 {
	g := groupingOf(k.Tile, sizes)
	g.rowUnitsDeviation = 0 // nothing is left to chance
	return c.time(k, w, rows, g)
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

// time has the units run in waves, each held to the rates that the SMs share. The last lasts as long as its tallest tile.
func (c *CostModel) time(k Kernel, w Workload, rows int, g grouping) float64 {
	w = k.ungated(w)
	_, unitColumns := k.Tile.unit()
	groups, columnUnits := float64(w.Groups), float64(tensor.CeilDiv(w.N, unitColumns))
	units, clusters := groups*g.rowUnits*columnUnits, float64(w.Limits.SMs/k.clusterBlocks())
	wavesOf := func(units float64) float64 { return math.Ceil(units/clusters - 1e-6) }
	waves := wavesOf(units)
	idleSMs := 1 - units/(waves*clusters)

	// In the first wave the SMs ask for each line at the same moment, which costs L2 next to nothing.
	memory, l2 := c.unitTraffic(k, w, rows, g, units)
	meanTile := c.tileTime(k, w.K, g.rows/g.rowTiles, g.subtiles/g.rowTiles, idleSMs)
	firstWave, laterWave := slowest(meanTile, clusters*memory), slowest(meanTile, clusters*memory, clusters*l2)
	timeOfTile := func(rows int) float64 {
		return c.tileTime(k, w.K, float64(rows), float64(tensor.CeilDiv(rows, subtileRows)), idleSMs)
	}
	tallest := min(g.mostRows, k.Rows)
	lastTile := timeOfTile(tallest)
	halves := k.halvesLastWave(w.Signals) && tallest > k.Rows/2

	if k.claims() && waves > severalWaves {
		if k.Multicast == MulticastEither { // stacked units past the last column are skipped
			units -= groups * max(0, g.rowUnits-1) * (columnUnits - float64(tensor.CeilDiv(w.N, k.Columns))/2)
			memory, l2 = c.unitTraffic(k, w, rows, g, units)
		}
		return c.Launch + units/clusters*slowest(meanTile, clusters*memory, clusters*l2) + claimedTail*lastTile
	}

	// With few groups, chance decides whether there is one more wave.
	time, deviation := c.Launch, g.rowUnitsDeviation*math.Sqrt(groups)
	loads := heavyLoad
	if deviation == 0 {
		loads = loads[:1]
	}
	for _, deviations := range loads {
		likelyUnits := math.Round(groups*g.rowUnits+deviations*deviation) * columnUnits
		earlierWaves := wavesOf(likelyUnits) - 1
		lastUnits := likelyUnits - earlierWaves*clusters
		lastWave := lastTile
		if halves && 2*lastUnits <= clusters {
			lastWave = c.HalvedTileDrag * timeOfTile(k.Rows/2)
		}
		all := slowest(lastWave, lastUnits*memory)
		if earlierWaves > 0 {
			all = firstWave + (earlierWaves-1)*laterWave + slowest(lastWave, lastUnits*memory, lastUnits*l2)
		}
		time += all / float64(len(loads))
	}
	time += c.Imbalance * max(0, lastTile-laterWave) * math.Sqrt(waves-1)
	time += c.EdgeByte * float64((tallest+k.Columns)*k.StageBlocks*blockBytes+tallest*k.Columns*k.OutputBytes)
	if k.HasCounter && waves > severalWaves {
		time *= 1 + driftPerRow*float64(max(0, min(rows, 2*subtileRows)-rowsInStep))
	}
	if k.sharedBytes() <= halfSharedBytes {
		time -= c.SharedSMSaved
	}
	return time
}

// unitTraffic is the time for which one unit keeps memory busy, and L2.
func (c *CostModel) unitTraffic(k Kernel, w Workload, rows int, g grouping, units float64) (memory, l2 float64) {
	_, unitColumns := k.Tile.unit()
	groups, n, rowBytes := float64(w.Groups), float64(w.N), float64(w.K*blockBytes/k.blockK())
	bShare := float64(k.bBlockBytes()) / blockBytes
	perByte, opening := c.MemoryByte, min(1, openingBytes/(groups*n*bShare*rowBytes))
	if k.streams(w.Form, rows) {
		perByte += opening * (c.StreamedByte - c.MemoryByte)
	}
	memory = perByte * groups * ((g.rows+n*bShare)*rowBytes + float64(k.OutputBytes)*g.rows*n) / units
	l2OfA := c.L2Byte * g.rows / g.rowUnits * rowBytes
	l2 = l2OfA + c.L2Byte*float64(unitColumns)*bShare*rowBytes
	if k.Multicast == MulticastEither { // the units with whole tiles are stacked
		stacked := max(0, 1-1/g.rowUnits)
		l2 += stacked * (l2OfA - c.L2Byte*float64(k.Columns)*rowBytes)
	}
	l2 += c.L2StoredByte * g.rows / g.rowUnits * float64(unitColumns*k.OutputBytes)
	if k.StageBlocks > 1 { // only the small tiles have several blocks in a stage
		memory += (1 - opening) * smallTileDrag * l2OfA
	}
	return memory, l2
}

// tileTime is the time that an SM takes over one tile if the other SMs leave it the memory system.
func (c *CostModel) tileTime(k Kernel, kSize int, rows, subtiles, idleSMs float64) float64 {
	if k.FP4 {
		return c.fp4TileTime(k, kSize, rows)
	}
	columns, stageBlocks := float64(k.Columns), float64(k.StageBlocks)
	if k.Swapped {
		subtiles = columns / subtileRows
	}
	if k.SplitsColumns {
		subtiles *= 2 // each half counts as one
	}
	ownSubtiles := max(1, subtiles/float64(k.warpgroups()))
	multiply, between := c.subtileTime(k, idleSMs), 0.0
	if k.FP8 {
		between = c.Handover / stageBlocks
	}
	load := c.SMByte * (rows + columns) * blockBytes
	latency := (c.LoadLatency/stageBlocks + c.LatencyPerLoad*load) / float64(k.Stages-1)
	block := slowest(subtiles*multiply+c.LoadDrag*load, ownSubtiles*(multiply+between), load, latency)
	if k.OutputBytes == 4 && k.Stages*k.StageBlocks <= 3 {
		block *= c.ShortRingDrag
	}

	store, fixed := c.DirectColumn*min(1, rows/subtileRows), c.TileStart
	if k.StagedStore && rows >= warpRows {
		store = c.StagedColumn
	}
	if k.Multicast != NoMulticast {
		fixed += c.Cluster
	}
	if k.Swapped {
		store = c.SwappedRow
	}
	return float64(tensor.CeilDiv(kSize, k.blockK()))*block + fixed + store*float64(k.width()*k.OutputBytes/2)*ownSubtiles
}

// fp4TileTime follows the consumers' instructions, which take longer than the tensor core or the loads.
func (c *CostModel) fp4TileTime(k Kernel, kSize int, rows float64) float64 {
	subtile := c.Widening + c.WidenedRow*(rows+float64(k.Rows))/2
	return float64(kSize/scaleBlock*k.Columns/subtileRows)*subtile + c.TileStart + c.FP4TileRow*float64(k.Rows)
}

// subtileTime is the tensor core's time for one subtile and block.
func (c *CostModel) subtileTime(k Kernel, idleSMs float64) float64 {
	width := k.width()
	// A narrow wgmma waits for shared memory rather than for its multipliers.
	time := c.Tensor * (1 - c.IdleSMGain*idleSMs) * float64(max(2*width, subtileRows+width))
	switch {
	case !k.FP8:
		return time
	case k.BRowScales || k.Swapped:
		time *= c.ColumnScaleDrag
	case scaleBlock%width != 0:
		time += c.Segment * float64(k.segments())
	}
	return time + c.BatchGap/float64(k.StageBlocks)
}
