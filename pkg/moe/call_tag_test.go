package moe

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCallTagsNeverRepeat(t *testing.T) {
	const lastCall = 1 << 41
	for _, age := range []int{2, 2 + 1<<16, unknownCallTag - 1} {
		assert.Equal(t, age, callTag(lastCall-age, lastCall))
	}
	for _, age := range []int{-2, 0, unknownCallTag + 2, 2 + 1<<40} {
		assert.Equal(t, unknownCallTag, callTag(lastCall-age, lastCall))
	}
	assert.Equal(t, unknownCallTag, callTag(0, 5))
}
