package scale

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/tensor"
)

func TestStepFor(t *testing.T) {
	const refuse Step = -1
	for _, row := range []struct {
		dtype                       tensor.DType
		block                       Block
		hopper, later, castDisabled Step
	}{
		{tensor.Float32, Block{1, 128}, MakeMNMajor, Pack, MakeMNMajor},
		{tensor.Float32, Block{128, 128}, Keep, Pack, Keep},
		{tensor.Float32, Block{1, 32}, Pack, Pack, refuse},
		{tensor.Float32, Block{32, 32}, Pack, Pack, refuse},
		{tensor.Float32, Block{64, 128}, Pack, Pack, refuse},
		{tensor.Float32, Block{1, 64}, refuse, refuse, refuse},
		{tensor.Int32, Block{1, 128}, Keep, Keep, Keep},
		{tensor.Int32, Block{1, 32}, Keep, Keep, Keep},
		{tensor.Int32, Block{128, 128}, refuse, refuse, refuse},
		{tensor.Int32, Block{1, 16}, refuse, refuse, refuse},
		{tensor.BFloat16, Block{1, 128}, refuse, refuse, refuse},
	} {
		for arch, usual := range map[int]Step{90: row.hopper, 100: row.later, 120: row.later, 121: row.later} {
			for disableCast, want := range map[bool]Step{false: usual, true: row.castDisabled} {
				step, err := StepFor(arch, row.dtype, row.block, disableCast)
				if err != nil {
					require.ErrorContains(t, err, "Unknown SF transformation")
					step = refuse
				}
				assert.Equal(t, want, step, "SM%d, %v, %v, cast disabled: %v", arch, row.dtype, row.block, disableCast)
			}
		}
	}
}

func TestTheCPUCountsAsHopper(t *testing.T) {
	transform := Transform{Scales: tensor.Of("sf", make([]float32, 10), tensor.Float32, 5, 2), MN: 5, K: 200, Block: Block{1, 128}}
	step, err := transform.Step()
	require.NoError(t, err)
	assert.Equal(t, MakeMNMajor, step)
}
