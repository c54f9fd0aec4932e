package main

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func widenAll(bf16 []uint16) (values []float64) {
	for _, bits := range bf16 {
		values = append(values, widen(bits))
	}
	return values
}

// multiply takes one expert's matrix from those of all.
func multiply(matrices []uint16, expert int, vector []float64) (product []float64) {
	size := len(matrices) / experts
	for row := range slices.Chunk(matrices[expert*size:][:size], len(vector)) {
		sum := 0.0
		for i, value := range vector {
			sum += widen(row[i]) * value
		}
		product = append(product, sum)
	}
	return product
}

// reference rounds nothing.
func reference(l *layer) []float64 {
	sums := make([]float64, tokens*hidden)
	for slot, expert := range l.topKIdx {
		token := slot / topK
		gateUp := multiply(l.gateUp, int(expert), widenAll(l.x[token*hidden:][:hidden]))
		activations := make([]float64, intermediate)
		for i, gate := range gateUp[:intermediate] {
			activations[i] = gate / (1 + math.Exp(-gate)) * gateUp[intermediate+i]
		}
		for i, result := range multiply(l.down, int(expert), activations) {
			sums[token*hidden+i] += float64(l.topKWeights[slot]) * result
		}
	}
	return sums
}

func TestBothRunsAreWithinRoundingOfTheReference(t *testing.T) {
	l := randomLayer()
	expected := reference(l)
	for name, run := range map[string]func(*layer) ([]uint16, error){"whole": runWhole, "split": runSplit} {
		sums, err := run(l)
		require.NoError(t, err, name)
		require.Len(t, sums, len(expected), name)
		assert.InDeltaSlice(t, expected, widenAll(sums), slices.Max(expected)/128, name)
	}
}

func Example() {
	main()
	// Output:
	// 16 tokens of 128 channels, each through 2 of 8 experts
	// whole:      the first token starts -0.40 -1.27 0.57
	// on 2 ranks: the first token starts -0.40 -1.27 0.57
	// they differ by at most 0.3% of the largest value; a step of BF16 is up to 0.8%
}
