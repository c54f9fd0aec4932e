package moe

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEveryCallHasATagOfItsOwn(t *testing.T) {
	tags := map[int]bool{}
	for number := range math.MaxUint16 + 1 {
		tags[scramble(uint16(number))&callTagMask] = true
	}
	assert.Len(t, tags, math.MaxUint16+1)
}

func TestNoTagIsTheMeanOfThoseOfNearbyCalls(t *testing.T) {
	var means []int
	for number := range math.MaxUint16 + 1 {
		for _, gap := range []int{2, 3, 4, 6} {
			if scramble(uint16(number-gap))+scramble(uint16(number+gap)) == 2*scramble(uint16(number)) {
				means = append(means, number)
			}
		}
	}
	assert.Empty(t, means)
}
