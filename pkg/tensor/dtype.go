package tensor

import "fmt"

// DType is an element type: DLPack's type code, bits and lanes, packed.
type DType uint32

// The element types that operations ask for.
//
//python:export DTYPE_
const (
	Int8     DType = 0<<24 | 8<<16 | 1
	Int32    DType = 0<<24 | 32<<16 | 1
	Int64    DType = 0<<24 | 64<<16 | 1
	Uint32   DType = 1<<24 | 32<<16 | 1
	Uint8    DType = 1<<24 | 8<<16 | 1
	Bool     DType = 6<<24 | 8<<16 | 1
	Float32  DType = 2<<24 | 32<<16 | 1
	BFloat16 DType = 4<<24 | 16<<16 | 1
	E4M3     DType = 10<<24 | 8<<16 | 1
)

// DTypeOf converts DLPack's description of an element type.
func DTypeOf(code, bits uint8, lanes uint16) DType {
	return DType(code)<<24 | DType(bits)<<16 | DType(lanes)
}

func (t DType) bits() int { return int(t >> 16 & 0xFF) }

// Bytes is the size of one element.
func (t DType) Bytes() int { return t.bits() * int(t&0xFFFF) / 8 }

// IsFloat says whether each element is one real floating-point number.
func (t DType) IsFloat() bool {
	const float, bfloat, firstNarrowFloat = 2, 4, 7
	code := t >> 24
	return (code == float || code == bfloat || code >= firstNarrowFloat) && t&0xFFFF == 1
}

var (
	sizedNames = map[DType]string{0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
	fixedNames = map[DType]string{
		6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz",
		14: "float8_e8m0fnu", 17: "float4_e2m1fn_x2",
	}
)

// String gives PyTorch's name for the type.
func (t DType) String() string {
	code := t >> 24
	if name, ok := sizedNames[code]; ok {
		return fmt.Sprintf("%s%d", name, t.bits())
	}
	if name, ok := fixedNames[code]; ok {
		return name
	}
	return fmt.Sprintf("DLPack type %d of %d bits", uint32(code), t.bits())
}
