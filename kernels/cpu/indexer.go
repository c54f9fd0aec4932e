package cpu

// #include "indexer.h"
import "C"

import "unsafe"

// IndexerRows are contiguous rows of FP8 or FP4. Exponents has a word for each row, and FP8 may go without.
type IndexerRows struct {
	Codes, Exponents unsafe.Pointer
	Count, Dim       int
	FP4              bool
}

func (r IndexerRows) widen(wide []float32, rowStride, valueStride int) {
	C.widen_indexer_rows((*C.uint8_t)(r.Codes), (*C.uint32_t)(r.Exponents), C.bool(r.FP4), C.int(r.Count), C.int(r.Dim),
		(*C.float)(&wide[:r.Count*r.Dim][0]), C.int(rowStride), C.int(valueStride))
}

// WidenAsKeys writes the rows as ScoreKeys takes its keys.
func (r IndexerRows) WidenAsKeys(wide []float32) { r.widen(wide, r.Dim, 1) }

// WidenAsHeads writes the rows as ScoreKeys takes a token's heads. If wide has room for more heads, they are left alone.
func (r IndexerRows) WidenAsHeads(wide []float32) { r.widen(wide, 1, len(wide)/r.Dim) }

// ScoreKeys writes, for each key, the weighted sum over heads of relu(head . key).
// The number of heads, and the capacities of keys and scores, are multiples of 8 rows.
func ScoreKeys(heads, weights, keys, scores []float32) {
	C.score_keys(avx2, (*C.float)(&heads[0]), (*C.float)(&weights[0]), C.int(len(weights)), C.int(len(heads)/len(weights)),
		(*C.float)(&keys[0]), C.int(len(scores)), (*C.float)(&scores[0]))
}
