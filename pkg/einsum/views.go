package einsum

import (
	"strings"

	"moego/pkg/cuda"
	"moego/pkg/restride"
	"moego/pkg/tensor"
)

// permuted reorders a view whose dimensions are named by letters. An absent view stays so.
func permuted(v tensor.View, letters, wanted string) tensor.View {
	result := v
	for i := range len(wanted) {
		from := strings.IndexByte(letters, wanted[i])
		result.Shape[i], result.Strides[i] = v.Shape[from], v.Strides[from]
	}
	return result
}

// cut views a matrix as a stack of its slices along dimension 0 or 1. They start at first, and at every period after it.
func cut(v tensor.View, dim, count, first, size, period int) tensor.View {
	stack := v
	var start [2]int
	start[dim] = first
	stack.Data, stack.Dims = v.At(0, start[0], start[1]), 3
	stack.Shape = [tensor.MaxDims]int{count, v.Shape[0], v.Shape[1]}
	stack.Strides = [tensor.MaxDims]int{period * v.Strides[dim], v.Strides[0], v.Strides[1]}
	stack.Shape[1+dim] = size
	return stack
}

// repeated is a stack that has the same matrix many times.
func repeated(v tensor.View, count int) tensor.View { return cut(v, 0, count, 0, v.Shape[0], 0) }

func copying(source, target tensor.View) step {
	return func(stream cuda.Stream) error { return restride.Copy(source, target, stream) }
}

// zeroing takes matrices with contiguous rows.
func zeroing(v tensor.View) step {
	return func(stream cuda.Stream) (err error) {
		for i := 0; i < v.Size(-3) && err == nil; i++ {
			err = restride.Zero(v.Matrix(v.At(i, 0, 0), v.Size(-2), v.Size(-1), v.Stride(-2)), stream)
		}
		return err
	}
}
