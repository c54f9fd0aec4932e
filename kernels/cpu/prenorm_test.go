package cpu

import (
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

func TestPortablePrenormGivesTheSameBits(t *testing.T) {
	if !UsesAVX2() {
		t.Skip("this processor runs only the portable kernels")
	}
	draw := rand.New(rand.NewPCG(7, 8))
	const rows, columns, k = 5, 11, 600
	a := random(rows*k, func() uint16 { return uint16(math.Float32bits(float32(draw.NormFloat64())) >> 16) })
	b := random(columns*k, draw.Float32)
	results := func() []float32 {
		out := make([]float32, rows*columns+rows)
		PrenormTile{
			unsafe.Pointer(&a[0]), unsafe.Pointer(&b[0]), unsafe.Pointer(&out[rows]), unsafe.Pointer(&out[0]), k, k, columns, 1, rows, columns, k,
		}.Run()
		return out
	}
	fast := results()
	avx2 = false
	defer func() { avx2 = true }()
	assert.NotContains(t, fast, float32(0))
	assert.Equal(t, fast, results())
}
