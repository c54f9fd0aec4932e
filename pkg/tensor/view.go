// Package tensor describes borrowed tensors, and checks them with errors that name the argument, value and rule.
package tensor

import "unsafe"

// MaxDims is the most dimensions that a view can have.
const MaxDims = 6

// View is a tensor that somebody else owns. The zero View stands for an optional argument that was left out.
type View struct {
	Name    string // what the user calls it
	Data    unsafe.Pointer
	Dims    int
	Shape   [MaxDims]int
	Strides [MaxDims]int // in elements
	DType   DType
	Device  Device
}

// Of views a Go slice as a contiguous CPU tensor.
func Of[T any](name string, data []T, dtype DType, shape ...int) View {
	view := Describe(name, CPU, dtype, shape...)
	view.Data = unsafe.Pointer(unsafe.SliceData(data))
	return view
}

// Describe is a contiguous tensor that has no memory yet.
func Describe(name string, device Device, dtype DType, shape ...int) View {
	view := View{Name: name, Dims: len(shape), DType: dtype, Device: device}
	stride := 1
	for i := len(shape) - 1; i >= 0; i-- {
		view.Shape[i], view.Strides[i] = shape[i], stride
		stride *= max(shape[i], 1)
	}
	return view
}

// WithStrides returns the view with other strides.
func (v View) WithStrides(strides ...int) View {
	copy(v.Strides[:], strides)
	return v
}

// Present says whether the view stands for a tensor.
func (v *View) Present() bool { return v.DType != 0 }

// Address is the first element's address, as a kernel takes it.
func (v *View) Address() uint64 { return uint64(uintptr(v.Data)) }

// Size is the extent of a dimension counted from the end: -1 is the last. A missing dimension has size 1.
func (v *View) Size(fromEnd int) int {
	if v.Dims+fromEnd < 0 {
		return 1
	}
	return v.Shape[v.Dims+fromEnd]
}

// Stride is the stride of a dimension counted from the end.
// It is 0 for a dimension of at most one element, where PyTorch's value is arbitrary.
func (v *View) Stride(fromEnd int) int {
	if v.Size(fromEnd) <= 1 {
		return 0
	}
	return v.Strides[v.Dims+fromEnd]
}

// Count is the number of elements.
func (v *View) Count() int {
	count := 1
	for _, size := range v.Shape[:v.Dims] {
		count *= size
	}
	return count
}

// At is the address of an element in a stack of matrices. A view of two dimensions has only matrix 0.
func (v *View) At(matrix, row, column int) unsafe.Pointer {
	return unsafe.Add(v.Data, (matrix*v.Stride(-3)+row*v.Stride(-2)+column*v.Stride(-1))*v.DType.Bytes())
}

// Transposed swaps the last two dimensions.
func (v *View) Transposed() View {
	t, last := *v, v.Dims-1
	t.Shape[last], t.Shape[last-1] = v.Shape[last-1], v.Shape[last]
	t.Strides[last], t.Strides[last-1] = v.Strides[last-1], v.Strides[last]
	return t
}

// Matrix is a matrix of the view's type and device, with contiguous rows, at some address.
func (v *View) Matrix(data unsafe.Pointer, rows, columns, pitch int) View {
	return View{
		Name: v.Name, Data: data, Dims: 2, Shape: [MaxDims]int{rows, columns}, Strides: [MaxDims]int{pitch, 1},
		DType: v.DType, Device: v.Device,
	}
}

// HasAlignedRows says whether the rows are contiguous and each starts on a 16-byte boundary.
func (v *View) HasAlignedRows() bool {
	offsets := int(v.Address())
	for i := -v.Dims; i < -1; i++ {
		offsets |= v.Stride(i) * v.DType.Bytes()
	}
	return v.Count() == 0 || (v.Size(-1) == 1 || v.Stride(-1) == 1) && offsets%VectorBytes == 0
}

// MayOverlap says whether the ranges of addresses that two views span have any in common.
func (v *View) MayOverlap(other *View) bool {
	hasElements := v.Data != nil && other.Data != nil && v.Count() > 0 && other.Count() > 0
	return hasElements && v.Address() < other.end() && other.Address() < v.end()
}

func (v *View) end() uint64 { return v.Address() + uint64(v.SpanBytes()) }

// SpanBytes is the distance from the first element to the end of the last, which is the memory that the view needs.
func (v *View) SpanBytes() int {
	if v.Count() == 0 {
		return 0
	}
	elements := 1
	for i := range v.Dims {
		elements += (v.Shape[i] - 1) * v.Strides[i]
	}
	return elements * v.DType.Bytes()
}

// Elements is the memory of a contiguous CPU view. It is empty for an absent one.
func Elements[T any](v *View) []T {
	if v.Data == nil {
		return nil
	}
	var element T
	return unsafe.Slice((*T)(v.Data), v.Count()*v.DType.Bytes()/int(unsafe.Sizeof(element)))
}

// CeilDiv is x/y rounded up.
func CeilDiv(x, y int) int { return (x + y - 1) / y }

// Align rounds x up to a multiple of y.
func Align(x, y int) int { return CeilDiv(x, y) * y }
