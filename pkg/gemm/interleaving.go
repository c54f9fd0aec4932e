package gemm

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Interleaving is the order of the gates and the ups in a gated GEMM's weights.
type Interleaving int8

// Scales for each row have the order of their rows. A block scale is always that of 128 gates or of 128 ups.
const (
	NotInterleaved  Interleaving = iota // all the gates, and then all the ups
	InterleavedRows                     // 8 gates and 8 ups in turn; but the gates' block scales all come first
	InterleavedAll                      // and the block scales take turns too
)

// A bundle is 8 gates and their ups, in interleaved weights. TMA is told that each is a matrix, so a box can leave out either.
const (
	bundleGates       = 8
	interleavedBundle = 2 * bundleGates
)

// BundlesPerGroup is the distance between the groups of interleaved weights, or 0 if that is no whole number of bundles.
func BundlesPerGroup(weights *tensor.View) int {
	bundleStride := interleavedBundle * weights.Stride(-2)
	switch {
	case weights.Size(-3) == 1:
		return weights.Size(-2) / interleavedBundle
	case bundleStride <= 0 || weights.Stride(-3)%bundleStride != 0 || weights.Stride(-3)/bundleStride > maxSize/weights.Size(-3):
		return 0
	}
	return weights.Stride(-3) / bundleStride
}

// EncodeInterleaved describes such weights to TMA, for a box of only gates or only ups. kernels/common/interleaving.cuh finds it.
func EncodeInterleaved(m *cuda.TensorMap, weights *tensor.View, boxRows, boxColumns int) error {
	bundles := *weights
	copy(bundles.Shape[:], []int{(weights.Size(-3)-1)*BundlesPerGroup(weights) + weights.Size(-2)/interleavedBundle, interleavedBundle})
	bundles.Strides[0] = interleavedBundle * weights.Stride(-2)
	return m.EncodeStack(&bundles, boxRows/bundleGates, bundleGates, boxColumns)
}

// interleavedOnCPU copies a tile's gates, or its ups, to rows that follow each other. Row scales are copied with them.
func (p *Problem) interleavedOnCPU(tile span, half, column, columns int) cpu.Operand {
	b, scales := p.onCPU(&p.B, tile, 0, half*p.n()+column), &p.B.Scales
	if p.Gating.Interleaving == InterleavedAll {
		b.FirstScaleRow = 2*column + half*scaleBlock
	}
	rowBytes, words := p.B.Values.Size(-1)*p.B.Values.DType.Bytes(), scales.Size(-1)
	values, rowScales := make([]byte, columns*rowBytes), make([]uint32, columns*words)
	for i := range columns {
		row := (column+i)/bundleGates*interleavedBundle + half*bundleGates + i%bundleGates
		copy(values[i*rowBytes:], unsafe.Slice((*byte)(p.B.Values.At(tile.group, row, 0)), rowBytes))
		for word := 0; p.B.packed() && word < words; word++ {
			rowScales[i*words+word] = *(*uint32)(scales.At(tile.group, p.B.scaleRow(row), word))
		}
	}
	b.Values, b.RowStride = unsafe.Pointer(&values[0]), p.B.Values.Size(-1)
	if p.B.packed() {
		b.Scales, b.ScaleRowStride, b.ScaleWordStride, b.FirstScaleRow, b.ShuffledStride = unsafe.Pointer(&rowScales[0]), words, 1, 0, 0
	}
	return b
}
