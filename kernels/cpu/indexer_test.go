package cpu

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

func TestKeysScoreTheSameWithoutAVX2(t *testing.T) {
	const heads, dim, keys = 16, 64, 24
	random := rand.New(rand.NewPCG(1, 2))
	rows := func(count int) IndexerRows {
		codes := make([]byte, count*dim)
		for i := range codes {
			codes[i] = byte(random.Uint32()) &^ 1 // never NaN
		}
		return IndexerRows{Codes: unsafe.Pointer(&codes[0]), Count: count, Dim: dim}
	}
	wideHeads, wideKeys, weights := make([]float32, heads*dim), make([]float32, keys*dim), make([]float32, heads)
	rows(heads).WidenAsHeads(wideHeads)
	rows(keys).WidenAsKeys(wideKeys)
	for i := range weights {
		weights[i] = float32(random.NormFloat64())
	}

	fast, plain := make([]float32, keys), make([]float32, keys)
	ScoreKeys(wideHeads, weights, wideKeys, fast)
	had := avx2
	defer func() { avx2 = had }()
	avx2 = false
	ScoreKeys(wideHeads, weights, wideKeys, plain)
	assert.Equal(t, fast, plain)
	assert.NotContains(t, plain, float32(0))
}
