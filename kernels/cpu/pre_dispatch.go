package cpu

// #include "pre_dispatch.h"
import "C"

// QuantiseGroups casts a BF16 row of whole groups to E4M3. The words get each group's FP32 scale, or the groups'
// exponents, four to a word.
func QuantiseGroups(row []uint16, codes []byte, words []uint32, groupSize int, leastAmax float32, hasExponents bool) {
	C.quantise_groups((*C.uint16_t)(&row[0]), (*C.uint8_t)(&codes[:len(row)][0]), (*C.uint32_t)(&words[0]), C.int(len(row)),
		C.int(groupSize), C.float(leastAmax), C.bool(hasExponents))
}
