package jit_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

func gpu(arch, realArch int) *cuda.Device {
	return &cuda.Device{Name: "card", Properties: cuda.Properties{Arch: arch}, RealArch: realArch}
}

func TestOnlyAHopperThatDoesNotPoseRunsEveryProgram(t *testing.T) {
	own, portable := jit.Program{File: "own.cu"}, jit.Program{Portable: true}
	require.NoError(t, own.RunsOn(gpu(jit.Hopper, jit.Hopper)))
	require.NoError(t, portable.RunsOn(gpu(jit.Hopper, jit.Hopper)))
	for _, arch := range jittest.OtherArchs {
		require.NoError(t, portable.RunsOn(gpu(arch, arch)))
		_, err := own.Load(gpu(arch, arch), 0, "kernel")
		require.EqualError(t, err, fmt.Sprintf("cuda:0 (card) is SM%d, but own.cu needs Hopper (SM90)", arch))
	}
	require.NoError(t, portable.RunsOn(gpu(89, jit.Hopper)))
	require.ErrorContains(t, own.RunsOn(gpu(89, jit.Hopper)), "poses as SM89 under MOEGO_PORTABLE, but own.cu needs Hopper")
}

func TestGPUsBeforeAmpereAreRefused(t *testing.T) {
	_, err := jit.Program{Portable: true}.Load(gpu(75, 75), 0, "kernel")
	require.ErrorContains(t, err, "cuda:0 (card) is SM75, but moego needs SM80 (A100) or later")
	assert.Equal(t, err, jit.Supports(gpu(75, 75)))
}

// casts has each instruction that depends on the architecture, or on the suffix of its target.
var casts = jit.Program{File: "common/basics.cuh", Structs: jit.Structs{"SwigluForm": cpu.SwigluForm{}}, Constants: map[string]any{"UNUSED": `
#include "common/fp8.cuh"
#include "common/swiglu.cuh"
#include "nvfp4/format.cuh"
extern "C" __global__ void kernel(u32* out, float* in) {
  wait_for_previous_kernel(), allow_next_kernel();
  keep_larger_magnitudes(out[0], swiglu(out[1], out[2], {in[0], in[0]}));
  if (one_lane()) out[3] = to_e2m1_pair(in[1], from_e4m3(to_e4m3_pair(in[2], in[3])));
}`}}

func TestEveryGPUThatIsSupportedCompiles(t *testing.T) {
	jittest.NeedCompiler(t)
	compiler, err := jit.OpenCompiler()
	require.NoError(t, err)
	require.Subset(t, compiler.Archs, []int{jit.Ampere, 86, 89, jit.Hopper})
	for _, arch := range compiler.Archs {
		if arch >= jit.Ampere {
			require.NoError(t, jit.Supports(gpu(arch, arch)))
			for _, options := range [][]string{nil, {jittest.Quickly}} {
				_, report, err := casts.Compile(arch, options...)
				require.NoError(t, err, "SM%d", arch)
				assert.NotContains(t, report, "warning", "SM%d", arch)
			}
		}
	}
}

func TestAGPUThatIsNewerThanTheCompilerIsNamed(t *testing.T) {
	jittest.NeedCompiler(t)
	_, err := jit.Program{Portable: true}.Load(gpu(990, 990), 0, "kernel")
	require.ErrorContains(t, err, "cannot compile for SM990: install a PyTorch built for a later CUDA, or set MOEGO_NVRTC")
	assert.Equal(t, err, jit.Supports(gpu(990, 990)))
}

func TestAPosingGPUGetsTheOlderSourceAndItsOwnCode(t *testing.T) {
	jittest.NeedCompiler(t)
	posing := program("static_assert(ARCH == 80 && __CUDA_ARCH__ == 900);")
	_, _, err := posing.Compile(jit.Hopper)
	require.ErrorContains(t, err, "static assertion failed")
	posing.Posing = jit.Ampere
	_, _, err = posing.Compile(jit.Hopper)
	require.NoError(t, err)
}

func TestAQuickCompileStillFindsMissingInstructionsAndWarnings(t *testing.T) {
	jittest.NeedCompiler(t)
	_, _, err := program(`asm volatile("griddepcontrol.wait;");`).Compile(89, jittest.Quickly)
	require.ErrorContains(t, err, "requires .target sm_90")
	_, report, err := program("int unused;").Compile(89, jittest.Quickly)
	require.NoError(t, err)
	assert.Contains(t, report, "warning")
}
