package cuda

// #cgo noescape driver_encode_map
// #cgo nocallback driver_encode_map
// #include "driver.h"
import "C"

import (
	"math/bits"
	"unsafe"

	"moego/pkg/tensor"
)

// TensorMap tells TMA how to cut a stack of matrices into boxes.
type TensorMap [16]uint64

// Encode describes a view with contiguous rows. A box's rows are swizzled over their width: 32, 64 or 128 bytes.
func (m *TensorMap) Encode(v *tensor.View, boxRows, boxColumns int) error {
	return m.EncodeStack(v, 1, boxRows, boxColumns)
}

// EncodeStack is Encode for a box that has the same rows of several matrices.
func (m *TensorMap) EncodeStack(v *tensor.View, boxMatrices, boxRows, boxColumns int) error {
	element := v.DType.Bytes()
	sizes := [3]C.uint64_t{C.uint64_t(v.Size(-1)), C.uint64_t(v.Size(-2)), C.uint64_t(v.Size(-3))}
	strides := [2]C.uint64_t{C.uint64_t(v.Stride(-2) * element), C.uint64_t(v.Stride(-3) * element)}
	box := [3]C.uint32_t{C.uint32_t(boxColumns), C.uint32_t(boxRows), C.uint32_t(boxMatrices)}
	dataType := [...]int{1: 0, 2: 9, 4: 7}[element]             // CUtensorMapDataType: bytes, BF16 and FP32, which TMA can add
	swizzle := bits.TrailingZeros(uint(boxColumns*element)) - 4 // CUtensorMapSwizzle: 1 is 32 bytes, 2 is 64, 3 is 128
	return check("describing a tensor to TMA", C.driver_encode_map(unsafe.Pointer(m), C.int(dataType),
		C.uint64_t(v.Address()), &sizes[0], &strides[0], &box[0], C.int(swizzle)))
}
