package gemm

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"moego/pkg/tensor"
)

func TestBlocksShareOutTheWeightsOfTheFirstWave(t *testing.T) {
	const sms = 128
	large := Tile{Rows: 128, Columns: 128, Stages: 5, StageBlocks: 1}
	rowsOfAllBlocks := func(tile Tile, form Form, groups, m, n int) int {
		problem := Problem{Form: form, D: tensor.View{Dims: 3, Shape: [6]int{groups, m, n}}}
		problem.B.Values = tensor.View{Dims: 3, Shape: [6]int{groups, n, 1024}}
		job := gpuJob{Kernel: Kernel{tile, decode, form.inKernels()}, sms: sms}
		return job.firstWaveRows(&problem) * job.blocks(&problem)
	}
	assert.Equal(t, 32*128, rowsOfAllBlocks(large, Dense, 1, 512, 8192), "a wave is 4 tiles high and 32 wide")
	assert.Equal(t, 32*128, rowsOfAllBlocks(large, Batched, 8, 512, 1024), "and goes on into the next groups")
	assert.Equal(t, 1024, rowsOfAllBlocks(large, Batched, 8, 4096, 1024), "unless the first has more bands")
	assert.Zero(t, rowsOfAllBlocks(large, KGrouped, 8, 512, 1024), "a group starts partway along B's rows")
	assert.Zero(t, rowsOfAllBlocks(Tile{Rows: 64, Columns: 64, Stages: 3, StageBlocks: 2}, Dense, 1, 64, 8192), "it starts beside the previous kernel")
}
