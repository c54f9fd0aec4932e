// Package restride copies a matrix, or a stack of them, from one set of strides to another.
package restride

import (
	"math/bits"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/copy/restride.cu.
type (
	strided struct {
		data                                  uint64 `cuda:"u8*"`
		matrixStride, rowStride, columnStride int
	}

	params struct {
		source, target          strided
		matrices, rows, columns int
	}
)

const (
	patch   = 8
	threads = 256
)

var (
	program = jit.Program{
		File: "copy/restride.cu", Portable: true, Constants: map[string]any{"PATCH": patch}, Structs: jit.Structs{"Params": params{}},
	}
	// The first three are indexed by the logarithm of the element's size.
	kernelNames   = []string{"moego_copy_1", "moego_copy_2", "moego_copy_4", "moego_transpose_bytes"}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

// Copy moves elements of 1, 2 or 4 bytes between two views of one shape that do not overlap.
func Copy(source, target tensor.View, stream cuda.Stream) error {
	c := tensor.CheckOn(source.Device, source.Name)
	c.Range("the number of dimensions", source.Dims, 2, 3)
	c.Range("the size of an element", source.DType.Bytes(), 1, 4)
	c.Kind(&source, source.DType, source.Dims)
	c.Shape(&target, source.DType, source.Shape[:source.Dims]...)
	if c.Err != nil || source.Count() == 0 {
		return c.Err
	}
	if target.Stride(-1) != 1 {
		source, target = source.Transposed(), target.Transposed()
	}
	if source.Device != tensor.CPU {
		return copyOnGPU(&source, &target, stream)
	}
	[...]func(source, target tensor.View){copyOnCPU[uint8], copyOnCPU[uint16], copyOnCPU[uint32]}[sizeClass(&source)](source, target)
	return nil
}

func sizeClass(v *tensor.View) int { return bits.TrailingZeros(uint(v.DType.Bytes())) }

func stridedOf(v *tensor.View) strided {
	return strided{data: v.Address(), matrixStride: v.Stride(-3), rowStride: v.Stride(-2), columnStride: v.Stride(-1)}
}

// transposesInPatches says whether the copy is a transposition of bytes that can move a patch's line at a time.
func (p *params) transposesInPatches() bool {
	s, t := p.source, p.target
	offsets := int(s.data|t.data) | s.matrixStride | s.columnStride | t.matrixStride | t.rowStride | p.rows | p.columns
	return s.rowStride == 1 && t.columnStride == 1 && offsets%patch == 0
}

func load(device *cuda.Device) ([]cuda.Kernel, error) {
	return loadedKernels.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return program.Load(device, 0, kernelNames...)
	})
}

// StartLoading gets Copy's kernels ready while the caller compiles its own.
func StartLoading(device tensor.Device) (wait func()) {
	if _, loaded := loadedKernels.Peek(int(device)); loaded || device == tensor.CPU {
		return func() {}
	}
	return jit.Beside(func() {
		if gpu, err := cuda.Get(int(device)); err == nil {
			_, _ = load(gpu)
		}
	})
}

func copyOnGPU(source, target *tensor.View, stream cuda.Stream) error {
	device, err := cuda.Get(int(source.Device))
	if err != nil {
		return err
	}
	kernels, err := load(device)
	if err != nil {
		return err
	}
	p := params{
		source: stridedOf(source), target: stridedOf(target), matrices: source.Size(-3), rows: source.Size(-2),
		columns: source.Size(-1),
	}
	kernel, work := kernels[sizeClass(source)], p.matrices*tensor.CeilDiv(p.rows, patch)*p.columns
	if source.DType.Bytes() == 1 && p.transposesInPatches() {
		kernel, work = kernels[3], p.matrices*tensor.Align(p.rows, 64)*tensor.Align(p.columns, 32)/(patch*patch)
	}
	return device.Do(func() error {
		return kernel.Launch(cuda.Launch{Blocks: tensor.CeilDiv(work, threads), Threads: threads, Stream: stream}, unsafe.Pointer(&p))
	})
}

// copyOnCPU works in squares, which stay in the cache whichever way each side runs.
func copyOnCPU[Element any](source, target tensor.View) {
	const side = 64
	rows, columns, size := source.Size(-2), source.Size(-1), source.DType.Bytes()
	strips, sourceStep, targetStep := tensor.CeilDiv(rows, side), source.Stride(-1)*size, target.Stride(-1)*size
	cpu.Parallel(source.Size(-3)*strips, func(index int) {
		matrix, firstRow := index/strips, index%strips*side
		for column := 0; column < columns; column += side {
			for row := firstRow; row < min(rows, firstRow+side); row++ {
				from, to := source.At(matrix, row, column), target.At(matrix, row, column)
				for i := range min(side, columns-column) {
					*(*Element)(unsafe.Add(to, i*targetStep)) = *(*Element)(unsafe.Add(from, i*sourceStep))
				}
			}
		}
	})
}

// Zero clears a matrix whose rows are contiguous.
func Zero(v tensor.View, stream cuda.Stream) error {
	width := v.Size(-1) * v.DType.Bytes()
	if v.Device == tensor.CPU {
		for row := range v.Size(-2) {
			clear(unsafe.Slice((*byte)(v.At(0, row, 0)), width))
		}
		return nil
	}
	device, err := cuda.Get(int(v.Device))
	if err != nil {
		return err
	}
	return device.Do(func() error {
		return cuda.Memory(v.Address()).ZeroRows(v.Size(-2), width, max(width, v.Stride(-2)*v.DType.Bytes()), stream)
	})
}
