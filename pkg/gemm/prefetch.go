package gemm

import "moego/pkg/tensor"

// maxPrefetchedBytes of each row of B are about what memory delivers to one block of a narrow tile while it starts up.
const maxPrefetchedBytes = 4 * blockBytes

// planPrefetch fills in what kernels/gemm/prefetch.cuh reads.
func (j gpuJob) planPrefetch(p *Problem, arguments *params) {
	b, element := &p.B.Values, p.B.Values.DType.Bytes()
	arguments.bData, arguments.bGroupStride, arguments.bRowStride = b.Address(), b.Stride(-3)*element, b.Stride(-2)*element
	arguments.prefetchedBytes = int32(min(maxPrefetchedBytes, b.Size(-1)*element) &^ (tensor.VectorBytes - 1))
	// A dense problem has no sizes to read first, so its loads start at once.
	arguments.prefetchesFirstTile = arguments.readsBOnce && p.Form.HasLayout() && arguments.prefetchedBytes > 0
	if !arguments.prefetchesFirstTile {
		arguments.firstWaveRows = int32(j.firstWaveRows(p))
	}
}

// firstWaveRows is each block's share of the rows of B that the first wave is likely to multiply.
func (j gpuJob) firstWaveRows(p *Problem) int {
	// A small block can start while the previous kernel still needs the bandwidth.
	if j.sharedBytes() <= halfSharedBytes {
		return 0
	}
	// The kernel fetches from the start of B's rows, which is not where these problems' tiles start to read.
	if j.BMNMajor || p.Form.groupsAlongK() {
		return 0
	}
	unitRows, unitColumns := j.unit()
	blocks, rowUnits := j.blocks(p), tensor.CeilDiv(p.likelyRows(), unitRows)
	rows := tensor.CeilDiv(blocks/j.clusterBlocks(), min(rowUnits, j.bandUnits(p))) * unitColumns
	if rowUnits > j.bandUnits(p) { // the group's next band comes before the next group
		rows = min(rows, p.n())
	}
	return tensor.CeilDiv(min(rows, p.groups()*p.n()), blocks)
}
