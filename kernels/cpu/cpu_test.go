package cpu

import (
	"math"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

func random[T any](count int, draw func() T) []T {
	values := make([]T, count)
	for i := range values {
		values[i] = draw()
	}
	return values
}

// The Python tests hold the kernels that this machine runs to PyTorch. This holds the portable ones to those.
func TestPortableKernelsGiveTheSameBits(t *testing.T) {
	if !UsesAVX2() {
		t.Skip("this processor runs only the portable kernels")
	}
	draw := rand.New(rand.NewPCG(5, 6))
	code := func() byte { return byte(draw.IntN(127) + 128*draw.IntN(2)) }
	const rows, columns, k = 23, 72, 400
	a, b, scales := random(rows*k, code), random(columns*k, code), random(4*columns, draw.Float32)
	a[5], b[k] = 0x7F, 0xFF
	x := random(3*256, func() uint16 { return uint16(math.Float32bits(float32(draw.NormFloat64())) >> 16) })

	results := func() []any {
		operand := func(values []byte) Operand {
			return Operand{Values: unsafe.Pointer(&values[0]), Scales: unsafe.Pointer(&scales[0]), RowStride: k, ScaleRowStride: 4, ScaleWordStride: 1, ScaleRows: 1, ScaleK: 128}
		}
		d, codes, blockScales, sums := make([]uint16, rows*columns), make([]byte, len(x)), make([]float32, 6), make([]float32, 256)
		GemmTile(operand(a), operand(b), Output{Data: unsafe.Pointer(&d[0]), RowStride: columns, Gain: 1}, rows, columns, k)
		plain, wide := Operand{Values: unsafe.Pointer(&x[0]), RowStride: 40, ScaleK: 128}, make([]float32, 19*19)
		GemmTile(plain, plain, Output{Data: unsafe.Pointer(&wide[0]), RowStride: 19, Gain: 1, FP32: true}, 19, 19, 32)
		QuantiseRow(x, codes, blockScales, false)
		AddRow(sums, x, scales[0])
		AddRow(sums, x[256:], scales[1])
		return []any{d, wide, codes, blockScales, sums}
	}
	fast := results()
	avx2 = false
	defer func() { avx2 = true }()
	assert.Equal(t, fast, results())
}

func TestParallelRunsEachTaskOnce(t *testing.T) {
	for _, count := range []int{0, 1, 1000} {
		var sum atomic.Int64
		Parallel(count, func(index int) { sum.Add(int64(index + 1)) })
		assert.EqualValues(t, count*(count+1)/2, sum.Load())
	}
}
