package cpu

// #include "prenorm.h"
import "C"

import "unsafe"

// The largest PrenormTile.
const (
	PrenormTileRows   = C.PRENORM_TILE_ROWS
	PrenormMaxColumns = C.PRENORM_MAX_COLUMNS
)

// PrenormTile points at the first elements of a BF16 A, and of FP32 B, D and Squares. KSize is a multiple of 8.
type PrenormTile struct {
	A, B, D, Squares                                  unsafe.Pointer
	ARowStride, BRowStride, DRowStride, SquaresStride int
	Rows, Columns, KSize                              int
}

// Run writes A * B^T, with B rounded to TF32, and the sum of the squares of each row of A.
func (t PrenormTile) Run() {
	C.prenorm_tile(avx2, C.PrenormTile{
		a: (*C.uint16_t)(t.A), b: (*C.float)(t.B), d: (*C.float)(t.D), squares: (*C.float)(t.Squares),
		a_row_stride: C.int64_t(t.ARowStride), b_row_stride: C.int64_t(t.BRowStride),
		d_row_stride: C.int64_t(t.DRowStride), squares_stride: C.int64_t(t.SquaresStride),
		rows: C.int64_t(t.Rows), columns: C.int64_t(t.Columns), k_size: C.int64_t(t.KSize),
	})
}
