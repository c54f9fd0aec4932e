// Package cpu holds the CPU's kernels, in C: AVX2 where the processor has it, and portable code otherwise.
package cpu

// #cgo CFLAGS: -O3
// #cgo LDFLAGS: -lm
// #include "cpu.h"
import "C"

import "unsafe"

// The largest tile that GemmTile takes. Its columns are one block of weight scales.
const (
	TileRows    = C.GEMM_TILE_ROWS
	TileColumns = C.GEMM_TILE_COLUMNS
)

var avx2 = C.cpu_has_avx2()

// Operand is the twin of that in cpu.h. Strides count elements.
type Operand struct {
	Values, Scales                                             unsafe.Pointer
	RowStride, ScaleRowStride, ScaleWordStride, ShuffledStride int
	FirstScaleRow, ScaleRows, ScaleK                           int
	FP4, Packed, E4M3Scales                                    bool
}

func (o Operand) toC() C.Operand {
	return C.Operand{
		values: o.Values, scales: (*C.uint32_t)(o.Scales), row_stride: C.int64_t(o.RowStride),
		scale_row_stride: C.int64_t(o.ScaleRowStride), scale_word_stride: C.int64_t(o.ScaleWordStride), shuffled_stride: C.int64_t(o.ShuffledStride),
		first_scale_row: C.int(o.FirstScaleRow), scale_rows: C.int(o.ScaleRows), scale_k: C.int(o.ScaleK),
		fp4: C.bool(o.FP4), packed: C.bool(o.Packed), e4m3_scales: C.bool(o.E4M3Scales),
	}
}

// Output points at a tile's first element, which is BF16 or FP32.
type Output struct {
	Data              unsafe.Pointer
	RowStride         int
	Gain              float32 // that the product is multiplied by
	FP32, Accumulates bool
}

// GemmTile writes one tile of A * B^T, or adds it to the output. With k of 0 the product is zeros.
func GemmTile(a, b Operand, d Output, rows, columns, k int) {
	output := C.Output{data: d.Data, row_stride: C.int64_t(d.RowStride), gain: C.float(d.Gain), fp32: C.bool(d.FP32), accumulates: C.bool(d.Accumulates)}
	C.gemm_tile(avx2, a.toC(), b.toC(), output, C.int(rows), C.int(columns), C.int64_t(k))
}

// QuantiseRow casts a BF16 row to E4M3, with a scale for each 128 values.
func QuantiseRow(row []uint16, codes []byte, scales []float32, powerOfTwo bool) {
	C.quantise_row(avx2, (*C.uint16_t)(&row[0]), (*C.uint8_t)(&codes[0]), (*C.float)(&scales[0]), C.int(len(row)), C.bool(powerOfTwo))
}

// Square has as many BF16 values as share a scale of FP8 weights.
type Square [128][128]uint16

// QuantiseSquare writes lines of E4M3 codes, which are the rows or the columns, and returns each line's scale.
func QuantiseSquare(square *Square, transposes, hasOneScale bool, leastAmax float32, codes unsafe.Pointer, pitch int) (scales [128]float32) {
	C.quantise_square((*C.uint16_t)(&square[0][0]), C.bool(transposes), C.bool(hasOneScale), C.float(leastAmax),
		(*C.uint8_t)(codes), C.int64_t(pitch), (*C.float)(&scales[0]))
	return scales
}

// UsesAVX2 says whether the kernels run their AVX2 code.
func UsesAVX2() bool { return bool(avx2) }

// QuantiseNVFP4Row casts a BF16 row to E2M1 codes and a scale byte for each 16 values.
func QuantiseNVFP4Row(row []uint16, codes, scales []byte, global float32, exponents bool) {
	C.quantise_nvfp4_row((*C.uint16_t)(&row[0]), (*C.uint8_t)(&codes[0]), (*C.uint8_t)(&scales[0]), C.int(len(row)),
		C.float(global), C.bool(exponents))
}

// DequantiseNVFP4Row is the inverse of QuantiseNVFP4Row.
func DequantiseNVFP4Row(row []uint16, codes, scales []byte, global float32, exponents bool) {
	C.dequantise_nvfp4_row((*C.uint16_t)(&row[0]), (*C.uint8_t)(&codes[0]), (*C.uint8_t)(&scales[0]), C.int(len(row)),
		C.float(global), C.bool(exponents))
}

// WidenWeightsRow writes a row of FP8 or MXFP4 weights as BF16. It has a word of scales for each 128 values. The strides
// count elements, and MXFP4 codes are contiguous.
func WidenWeightsRow(row []uint16, codes unsafe.Pointer, codeStride int, words unsafe.Pointer, wordStride int, fp4 bool) {
	C.widen_weights_row((*C.uint16_t)(&row[0]), C.int(len(row)), (*C.uint8_t)(codes), C.int64_t(codeStride),
		(*C.uint32_t)(words), C.int64_t(wordStride), C.bool(fp4))
}

// AddRow adds the start of a BF16 row, times a factor, to the sums. Each sum is rounded once.
func AddRow(sums []float32, row []uint16, factor float32) {
	C.add_row(avx2, (*C.float)(&sums[0]), (*C.uint16_t)(&row[:len(sums)][0]), C.float(factor), C.int(len(sums)))
}

// RoundRow writes the sums as BF16.
func RoundRow(sums []float32, row []uint16) {
	C.round_row((*C.float)(&sums[0]), (*C.uint16_t)(&row[:len(sums)][0]), C.int(len(sums)))
}

// SwigluForm is gemm.Swiglu as the kernels take it, a GPU's too.
type SwigluForm struct {
	GateLimit, UpLimit float32
	Alpha              float32
	DecayRate          float32 // -Alpha * log2(e)
	MinusBeta          float32 // since subtracting 0 keeps the sign of a zero, and adding it does not
}

func (f SwigluForm) toC() C.SwigluForm {
	return C.SwigluForm{gate_limit: C.float(f.GateLimit), up_limit: C.float(f.UpLimit), alpha: C.float(f.Alpha), minus_beta: C.float(f.MinusBeta)}
}

// SwigluRow writes SwiGLU of BF16 gates and ups.
func SwigluRow(gates, ups, out []uint16, form SwigluForm) {
	C.swiglu_row((*C.uint16_t)(&gates[0]), (*C.uint16_t)(&ups[0]), (*C.uint16_t)(&out[0]), C.int(len(out)), form.toC())
}

// SwigluBackwardRow takes the gradients of a row that is then weighted. The gates and ups become their own gradients,
// and the gradients the weighted row. It returns the weight's.
func SwigluBackwardRow(gates, ups, gradients []uint16, weight float32, form SwigluForm) float32 {
	return float32(C.swiglu_backward_row((*C.uint16_t)(&gates[0]), (*C.uint16_t)(&ups[0]), (*C.uint16_t)(&gradients[0]),
		C.int(len(gradients)), C.float(weight), form.toC()))
}

// InterleavedSwigluRow is SwigluRow on 8 gates and 8 ups in turn, times a weight.
func InterleavedSwigluRow(gateUp []uint16, out []float32, weight float32, form SwigluForm) {
	C.interleaved_swiglu_row((*C.uint16_t)(&gateUp[:2*len(out)][0]), (*C.float)(&out[0]), C.int(len(out)), C.float(weight), form.toC())
}

// QuantiseMXFP8Row casts a row of whole 128s to E4M3, with an exponent for each 32 values, four to a word.
func QuantiseMXFP8Row(row []float32, codes []byte, words []uint32) {
	C.quantise_mxfp8_row((*C.float)(&row[0]), (*C.uint8_t)(&codes[0]), (*C.uint32_t)(&words[0]), C.int(len(row)))
}
