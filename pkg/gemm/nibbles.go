package gemm

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// nibblesParams is what Go passes to nibbles.cu.
type nibblesParams struct {
	source                           uint64 `cuda:"const u8*"` // [groups][rows / 2][k]
	groupStride, pairStride, kStride int
	target                           uint64 `cuda:"u8*"` // [groups][rows][k / 2]
	pitch, groups, pairs, bytes      int
}

var (
	nibblesProgram = jit.Program{File: "portable_gemm/nibbles.cu", Portable: true, Structs: jit.Structs{"Params": nibblesParams{}}}
	loadedNibbles  jit.Memo[int, []cuda.Kernel]
)

// transposeNibbles copies FP4 values that are paired across rows to matrices, one after another, where they are paired along K.
func transposeNibbles(source, target tensor.View, stream cuda.Stream) error {
	groups, pairs, bytes := source.Size(-3), source.Size(-2), target.Size(-1)
	if source.Device == tensor.CPU {
		cpu.Parallel(groups*pairs, func(line int) {
			at := func(v *tensor.View, row, column int) *byte { return (*byte)(v.At(line/pairs, row, column)) }
			for pair, i := line%pairs, 0; i < bytes; i++ {
				first, second := *at(&source, pair, 2*i), *at(&source, pair, 2*i+1)
				*at(&target, 2*pair, i), *at(&target, 2*pair+1, i) = first&0xF|second<<4, first>>4|second&0xF0
			}
		})
		return nil
	}
	device, err := cuda.Get(int(source.Device))
	if err != nil {
		return err
	}
	kernels, err := loadedNibbles.Get(device.Ordinal, func() ([]cuda.Kernel, error) { return nibblesProgram.Load(device, 0, "moego_transpose_nibbles") })
	if err != nil {
		return err
	}
	p := nibblesParams{
		source: source.Address(), groupStride: source.Stride(-3), pairStride: source.Stride(-2),
		kStride: source.Stride(-1), target: target.Address(), pitch: target.Stride(-2), groups: groups,
		pairs: pairs, bytes: bytes,
	}
	return device.Do(func() error {
		return kernels[0].Launch(cuda.Launch{Blocks: 8 * device.SMs, Threads: 256, Stream: stream}, unsafe.Pointer(&p))
	})
}
