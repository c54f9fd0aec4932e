package frame

import (
	"reflect"
	"unsafe"
)

// integerType moves values between the frame's int64 and a field of any integer type.
type integerType struct {
	bytes  uint8
	signed bool
}

func isInteger(t reflect.Type) bool { return t.Kind() >= reflect.Int && t.Kind() <= reflect.Uintptr }

func integerTypeOf(t reflect.Type) integerType {
	return integerType{bytes: uint8(t.Size()), signed: t.Kind() <= reflect.Int64}
}

// store says whether the field can hold the value.
func (t integerType) store(field unsafe.Pointer, value int64) bool {
	switch t.bytes {
	case 1:
		*(*int8)(field) = int8(value)
	case 2:
		*(*int16)(field) = int16(value)
	case 4:
		*(*int32)(field) = int32(value)
	default:
		*(*int64)(field) = value
		return t.signed || value >= 0
	}
	return t.load(field) == value
}

func (t integerType) load(field unsafe.Pointer) int64 {
	var value int64
	switch t.bytes {
	case 1:
		value = int64(*(*int8)(field))
	case 2:
		value = int64(*(*int16)(field))
	case 4:
		value = int64(*(*int32)(field))
	default:
		return *(*int64)(field)
	}
	if !t.signed {
		value &= 1<<(8*t.bytes) - 1
	}
	return value
}
