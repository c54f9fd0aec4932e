package einsum

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// params is what Go passes to kernels/einsum/partials.cu.
type params struct {
	partials                         uint64 `cuda:"const float*"` // contiguous
	d                                uint64 `cuda:"void*"`
	count, rows, columns, dRowStride int
	fp32, accumulates                bool
}

const threads = 256

var (
	program       = jit.Program{File: "einsum/partials.cu", Portable: true, Structs: jit.Structs{"Params": params{}}}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

// addPartials writes the sum of a contiguous stack of FP32 matrices to d, or adds it there.
func addPartials(partials, d *tensor.View, accumulates bool, stream cuda.Stream) error {
	if d.Device == tensor.CPU {
		cpu.Parallel(d.Size(-2), func(row int) { addPartialRows(partials, d, row, accumulates) })
		return nil
	}
	device, err := cuda.Get(int(d.Device))
	if err != nil {
		return err
	}
	kernels, err := loadedKernels.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return program.Load(device, 0, "moego_add_partials")
	})
	if err != nil {
		return err
	}
	p := params{
		partials: partials.Address(), d: d.Address(), count: partials.Size(-3), rows: d.Size(-2),
		columns: d.Size(-1), dRowStride: d.Stride(-2), fp32: d.DType == tensor.Float32, accumulates: accumulates,
	}
	return device.Do(func() error {
		return kernels[0].Launch(cuda.Launch{Blocks: tensor.CeilDiv(d.Count(), threads), Threads: threads, Stream: stream}, unsafe.Pointer(&p))
	})
}

func rowOf[T any](v *tensor.View, matrix, row int) []T {
	return unsafe.Slice((*T)(v.At(matrix, row, 0)), v.Size(-1))
}

func addPartialRows(partials, d *tensor.View, row int, accumulates bool) {
	sums := make([]float32, d.Size(-1))
	add := func(values []float32) {
		for i, value := range values {
			sums[i] += value
		}
	}
	for part := range partials.Size(-3) {
		add(rowOf[float32](partials, part, row))
	}
	if d.DType == tensor.Float32 {
		if accumulates {
			add(rowOf[float32](d, 0, row))
		}
		copy(rowOf[float32](d, 0, row), sums)
		return
	}
	if accumulates { // as in a GEMM, the product is rounded before it is added
		product := make([]uint16, len(sums))
		cpu.RoundRow(sums, product)
		clear(sums)
		cpu.AddRow(sums, product, 1)
		cpu.AddRow(sums, rowOf[uint16](d, 0, row), 1)
	}
	cpu.RoundRow(sums, rowOf[uint16](d, 0, row))
}
