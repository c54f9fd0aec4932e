// Package scale puts scale factors in the layouts that kernels and engines expect.
package scale

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// Pitch is the distance between the columns of an MN-major matrix of 4-byte scales: TMA needs multiples of 16 bytes.
func Pitch(rows int) int { return tensor.Align(rows, 4) }

// MNMajorStrides returns the strides of an FP32 matrix, or a stack of them, in the MN-major TMA-aligned layout.
func MNMajorStrides(sf *tensor.View) ([]int, error) {
	c := tensor.CheckOn(sf.Device, sf.Name)
	if sf.Dims != 2 && sf.Dims != 3 {
		c.Failf("%s has shape %s, but must be 2- or 3-dimensional", sf.Name, tensor.List(sf.Shape[:sf.Dims]))
	}
	c.Kind(sf, tensor.Float32, sf.Dims)
	if c.Err != nil {
		return nil, c.Err
	}
	pitch := Pitch(sf.Size(-2))
	return []int{pitch * sf.Size(-1), 1, pitch}[3-sf.Dims:], nil
}

// The twins of the structs in kernels/scale/restride.cu.
type (
	strided struct {
		data                                  uint64
		matrixStride, rowStride, columnStride int
	}

	params struct {
		source, target          strided
		matrices, rows, columns int
	}
)

const columnsPerThread = 8

var (
	restride = jit.Program{File: "scale/restride.cu", Constants: map[string]any{
		"COLUMNS_PER_THREAD": columnsPerThread, "PARAMS_BYTES": unsafe.Sizeof(params{}),
	}}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

func stridedOf(v *tensor.View) strided {
	return strided{v.Address(), v.Stride(-3), v.Stride(-2), v.Stride(-1)}
}

// Copy moves FP32 scales between two layouts of one shape.
func Copy(source, target tensor.View, stream cuda.Stream) error {
	if _, err := MNMajorStrides(&source); err != nil {
		return err
	}
	c := tensor.CheckOn(source.Device, source.Name)
	c.Shape(&target, tensor.Float32, source.Shape[:source.Dims]...)
	if c.Err != nil || source.Count() == 0 {
		return c.Err
	}
	p := params{stridedOf(&source), stridedOf(&target), source.Size(-3), source.Size(-2), source.Size(-1)}
	if source.Device == tensor.CPU {
		copyOnCPU(source, target)
		return nil
	}
	device, err := cuda.Get(int(source.Device))
	if err != nil {
		return err
	}
	kernels, err := loadedKernels.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return restride.Load(device, 0, "moego_restride_scales")
	})
	if err != nil {
		return err
	}
	const threads = 128
	blocks := tensor.CeilDiv(p.matrices*p.rows*tensor.CeilDiv(p.columns, columnsPerThread), threads)
	return device.Do(func() error {
		return kernels[0].Launch(cuda.Launch{Blocks: blocks, Threads: threads, Stream: stream}, unsafe.Pointer(&p))
	})
}

func copyOnCPU(source, target tensor.View) {
	cpu.Parallel(source.Size(-3), func(matrix int) {
		for row := range source.Size(-2) {
			for column := range source.Size(-1) {
				*(*uint32)(target.At(matrix, row, column)) = *(*uint32)(source.At(matrix, row, column))
			}
		}
	})
}
