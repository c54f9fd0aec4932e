package jit_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

// compileWith compiles a kernel that takes the value's struct as `p`.
func compileWith(t *testing.T, value any, body string) error {
	t.Helper()
	jittest.NeedCompiler(t)
	const declarations = `
		#include "common/copy.cuh"
		struct Inner { FIELDS(Inner); };
		struct Params { FIELDS(Params); };`
	program := jit.Program{File: "common/basics.cuh", Structs: jit.Structs{"Params": value, "Inner": inner{}}, Constants: map[string]any{
		"UNUSED": declarations + `extern "C" __global__ void kernel(const Params p) {` + body + "}",
	}}
	_, _, err := program.Compile(jit.Hopper)
	return err
}

type inner struct {
	Rows int32
}

func TestAKernelSeesTheFieldsOfAGoStruct(t *testing.T) {
	type Common struct{ RowStride int }
	type params struct {
		Common
		Out    uint64 `cuda:"float*"`
		Nested inner
		Table  [3]float32
	}
	require.NoError(t, compileWith(t, params{}, "p.out[p.row_stride] = p.table[2] * p.nested.rows; static_assert(sizeof(p.table) == 12);"))
	assert.ErrorContains(t, compileWith(t, params{}, "*p.out = p.column_stride;"), "column_stride")
}

func TestNamesWithInitialsAndAtomicFieldsAreTranslated(t *testing.T) {
	type params struct {
		ReadsBOnce  int
		TransferIDs [2]atomic.Uint64
	}
	require.NoError(t, compileWith(t, params{}, "static_assert(sizeof(p.reads_b_once) == 8 && sizeof(p.transfer_ids[1]) == 8);"))
}

func TestALayoutThatCUDAWouldChangeDoesNotCompile(t *testing.T) {
	type wrongTag struct {
		First  int32 `cuda:"u16"`
		Second int32
	}
	require.ErrorContains(t, compileWith(t, wrongTag{}, ""), "Params::first")

	type misaligned struct {
		Count int
		Map   cuda.TensorMap
		_     [56]byte
	}
	assert.ErrorContains(t, compileWith(t, misaligned{}, ""), "Params::map")
}
