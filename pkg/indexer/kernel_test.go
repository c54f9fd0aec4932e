package indexer

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
	"moego/pkg/tensor"
)

var (
	h100 = cuda.Properties{Arch: jit.Hopper, SMs: 132, SharedBytes: 227 << 10}
	a100 = cuda.Properties{Arch: jit.Ampere, SMs: 108, SharedBytes: 163 << 10}
	ada  = cuda.Properties{Arch: 89, SMs: 48, SharedBytes: 99 << 10}
)

func TestKernelsCompileCleanly(t *testing.T) {
	programs := map[string]jit.Program{"prepare": prepareProgram()}
	for _, k := range []kernel{
		{heads: 64, dim: 128, tokens: 4, hopper: true},
		{heads: 64, dim: 128, tokens: 4, hopper: true, paged: true, bf16Logits: true},
		{heads: 64, dim: 128, tokens: 2, hopper: true, paged: true},
		{heads: 32, dim: 64, tokens: 4, hopper: true, bf16Logits: true},
		{heads: 64, dim: 64, tokens: 4, hopper: true, paged: true}, // the shortest of registers
		{heads: 8, dim: 32, tokens: 1, hopper: true, paged: true},
		{heads: 64, dim: 128, tokens: 4},
		{heads: 64, dim: 128, tokens: 4, mx: true, fp4: true, paged: true},
		{heads: 124, dim: 128, tokens: 2, mx: true, paged: true},
		{heads: 8, dim: 32, tokens: 1, paged: true, bf16Logits: true},
	} {
		gpu := a100 // whose operands take the most room, so that its layout suits every architecture
		if k.hopper {
			gpu = h100
		}
		programs[fmt.Sprintf("%+v", k)] = k.program(gpu)
	}
	for name, program := range programs {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			jittest.CompilesCleanly(t, program)
		})
	}
}

func everyShape() (all []kernel) {
	for heads := headMultiple; heads <= maxHeads; heads += headMultiple {
		for _, dim := range []int{32, 64, 128} {
			k := fp8PrefillKernel(heads, jit.Hopper)
			for k.dim = dim; k.tokens > 0; k.tokens /= 2 {
				all = append(all, k)
			}
		}
	}
	return all
}

func TestEveryShapeFitsInSharedMemory(t *testing.T) {
	fits := func(k kernel, gpu cuda.Properties, leastStages, limit int) {
		stages, bytes := k.ring(gpu)
		assert.GreaterOrEqual(t, stages, leastStages, "%+v on %+v", k, gpu)
		assert.LessOrEqual(t, bytes, limit, "%+v on %+v", k, gpu)
	}
	for _, k := range everyShape() {
		if k.hopper {
			fits(k, h100, 4, h100.SharedBytes)
		}
		k.hopper = false
		mxfp8, fp4 := k, k
		mxfp8.mx, fp4.mx, fp4.fp4 = true, true, true
		for _, gpu := range []cuda.Properties{a100, ada, h100} {
			fits(k, gpu, 1, ada.SharedBytes)
			fits(mxfp8, gpu, 1, ada.SharedBytes)
			fits(fp4, gpu, 1, ada.SharedBytes)
		}
	}
}

func pagedProblem(requests, nextN, pagePadding int) *Problem {
	const pages, pageBytes = 2, 64 * 132
	cache := tensor.Of("kv_cache", make([]byte, pages*(pageBytes+pagePadding)), tensor.Uint8, pages, 64, 1, 132)
	cache.Strides[0] += pagePadding
	return &Problem{Q: tensor.Of("q", []byte(nil), tensor.E4M3, requests, nextN, 64, 128), Cache: cache}
}

func TestCountsOfTokensShareKernels(t *testing.T) {
	kernels := map[kernel]bool{}
	for _, requests := range []int{1, 7, 4096} {
		for nextN := 1; nextN < 20; nextN++ {
			kernels[pagedProblem(requests, nextN, 0).kernelFor(jit.Hopper)] = true
		}
	}
	assert.Len(t, kernels, 3)
}

func TestOnlyWhatTMACanReadGoesToHoppersKernel(t *testing.T) {
	require.True(t, pagedProblem(1, 1, 16).kernelFor(jit.Hopper).hopper)
	assert.False(t, pagedProblem(1, 1, 4).kernelFor(jit.Hopper).hopper)
	assert.False(t, pagedProblem(1, 1, 16).kernelFor(100).hopper)
}
