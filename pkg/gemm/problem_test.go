package gemm

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

func filled(name string, rows int, code byte, scales ...float32) Operand {
	return Operand{
		Values: tensor.Of(name, slices.Repeat([]byte{code}, rows*256), tensor.E4M3, rows, 256),
		Scales: tensor.Of(name, scales, tensor.Float32, len(scales)/2, 2),
	}
}

func example(d []uint16) Problem {
	const one, two = 0x38, 0x40
	return Problem{
		Recipe: BlockRecipe, A: filled("a", 2, one, 1, 2, 4, 0), B: filled("b", 8, two, 1, 0.5),
		D: tensor.Of("d", d, tensor.BFloat16, 2, 8),
	}
}

func TestRunsFromGoAlone(t *testing.T) {
	d := make([]uint16, 16)
	problem := example(d)
	done, _, err := TryRun(&problem, &Options{})
	require.NoError(t, err)
	require.False(t, done, "the CPU's work takes too long for TryRun")

	require.NoError(t, Run(&problem, &Options{}))
	const bf16Of512, bf16Of1024 = 0x4400, 0x4480
	assert.Equal(t, slices.Concat(slices.Repeat([]uint16{bf16Of512}, 8), slices.Repeat([]uint16{bf16Of1024}, 8)), d)
}

func TestAMissingDriverIsAnErrorAndTheCPUStillWorks(t *testing.T) {
	if _, err := cuda.Open(); err == nil || !strings.Contains(err.Error(), "libcuda") {
		t.Skip("there is a driver")
	}
	problem := example(make([]uint16, 16))
	onGPU := problem
	for _, view := range []*tensor.View{&onGPU.A.Values, &onGPU.A.Scales, &onGPU.B.Values, &onGPU.B.Scales, &onGPU.D} {
		view.Device = 0
	}
	require.ErrorContains(t, Run(&onGPU, &Options{}), "NVIDIA driver")
	require.NoError(t, Run(&problem, &Options{}))
}

func TestCheckingAndPlanningAllocateNothing(t *testing.T) {
	problem, rows := example(make([]uint16, 16)), 0
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		rows++
		plan(Workload{Format: problem.format(cuda.Properties{Arch: 90}), Groups: 1, N: 4096, K: 7168, Limits: Limits{SMs: 132}}, rows)
		if problem.check() != nil {
			t.Fail()
		}
	}))
}

func TestTheRoomForACopyOfAVastExpandedOperandDoesNotWrap(t *testing.T) {
	problem := example(make([]uint16, 16))
	problem.B.Values.Dims, problem.B.Values.Shape, problem.B.Values.Strides = 3, [6]int{maxSize, maxSize, 2}, [6]int{}
	assert.Greater(t, problem.copyBytes(&problem.B), 1<<60)
}

// Otherwise a sweep of M would alternate between two formats, and compile twice the kernels.
func TestACopyOfATransposedBF16OperandStaysMNMajor(t *testing.T) {
	defer func(actual func(tensor.Device) bool) { isHopper = actual }(isHopper)
	isHopper = func(tensor.Device) bool { return true }
	memory := make([]uint16, 1<<16)
	onGPU := func(first int, shape ...int) tensor.View {
		view := tensor.Of("t", memory[first:], tensor.BFloat16, shape...)
		view.Device = 0
		return view
	}
	for m := 2; m < 20; m++ {
		a, workspace := onGPU(0, 64, m), onGPU(1<<15, 1<<15)
		p := Problem{A: Operand{Values: a.Transposed()}, B: Operand{Values: onGPU(4096, 8, 64)}, D: onGPU(8192, m, 8)}
		require.NoError(t, p.check())
		require.NoError(t, p.moveToWorkspace(&workspace))
		assert.True(t, p.format(cuda.Properties{Arch: 90}).AMNMajor)
		assert.Zero(t, p.copyBytes(&p.A))
	}
}
