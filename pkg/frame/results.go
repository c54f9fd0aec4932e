package frame

// #include <stdlib.h>
// #include "frame.h"
import "C"

import (
	"fmt"
	"reflect"
	"unsafe"

	"moego/pkg/tensor"
)

// The kinds of result. frame.h says which words follow each.
const (
	noneResult    = C.RESULT_NONE
	boolResult    = C.RESULT_BOOL
	intResult     = C.RESULT_INT
	textResult    = C.RESULT_TEXT
	intsResult    = C.RESULT_INTS
	tensorsResult = C.RESULT_TENSORS
	tupleResult   = C.RESULT_TUPLE
)

const wordBytes = 8

// resultType says how a result, or a field of one, is written. Offsets are in bytes, from the start of the whole result.
type resultType struct {
	kind          int64
	integer       integerType
	offset        uintptr
	hasPresent    bool // it is an Optional
	presentOffset uintptr
	fields        []resultType // of a tuple
}

// resultTypeOf panics if Serve cannot return the type.
func resultTypeOf(t reflect.Type, offset uintptr) resultType {
	r := resultType{offset: offset}
	switch {
	case t == reflect.TypeFor[None]():
		r.kind = noneResult
	case isOptional(t):
		r = resultTypeOf(t.Field(0).Type, offset)
		r.hasPresent, r.presentOffset = true, offset+t.Field(1).Offset
	case isInteger(t):
		r.kind, r.integer = intResult, integerTypeOf(t)
	case t.Kind() == reflect.Bool:
		r.kind = boolResult
	case t.Kind() == reflect.String:
		r.kind = textResult
	case t.Kind() == reflect.Slice && t.Elem() == reflect.TypeFor[int]():
		r.kind = intsResult
	case t.Kind() == reflect.Slice && t.Elem() == reflect.TypeFor[*tensor.View]():
		r.kind = tensorsResult
	case t.Kind() == reflect.Struct:
		r.kind = tupleResult
		for field := range t.Fields() {
			r.fields = append(r.fields, resultTypeOf(field.Type, offset+field.Offset))
		}
	default:
		panic(fmt.Sprintf("no result can have type %v", t))
	}
	return r
}

func (r *resultType) appendValue(words []int64, result unsafe.Pointer) []int64 {
	if r.kind == noneResult || r.hasPresent && !*(*bool)(unsafe.Add(result, r.presentOffset)) {
		return append(words, noneResult)
	}
	words = append(words, r.kind)
	switch r.kind {
	case boolResult:
		words = append(words, int64(*valueAt[uint8](result, r.offset)))
	case intResult:
		words = append(words, r.integer.load(unsafe.Add(result, r.offset)))
	case textResult:
		words = appendText(words, *valueAt[string](result, r.offset))
	case intsResult:
		values := *valueAt[[]int](result, r.offset)
		words = appendInts(append(words, int64(len(values))), values)
	case tensorsResult:
		words = appendTensors(words, *valueAt[[]*tensor.View](result, r.offset))
	case tupleResult:
		words = append(words, int64(len(r.fields)))
		for i := range r.fields {
			words = r.fields[i].appendValue(words, result)
		}
	}
	return words
}

func valueAt[T any](start unsafe.Pointer, offset uintptr) *T { return (*T)(unsafe.Add(start, offset)) }

func appendInts(words []int64, values []int) []int64 {
	for _, value := range values {
		words = append(words, int64(value))
	}
	return words
}

func appendText(words []int64, text string) []int64 {
	words = append(words, int64(len(text)))
	start := len(words)
	for range tensor.CeilDiv(len(text), wordBytes) {
		words = append(words, 0)
	}
	if text != "" {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&words[start])), len(text)), text)
	}
	return words
}

func appendTensors(words []int64, views []*tensor.View) []int64 {
	words = append(words, int64(len(views)))
	for _, view := range views {
		words = append(words, int64(view.DType), int64(view.Dims))
		words = appendInts(words, view.Shape[:view.Dims])
		words = appendInts(words, view.Strides[:view.Dims])
		words = appendText(words, view.Name)
	}
	return words
}

// deliver copies a result to where the shim reads it.
func deliver(shared *sharedFrame, words []int64) {
	target := &shared.result[0]
	if len(words) > len(shared.result) {
		shared.long_result = (*C.int64_t)(C.malloc(C.size_t(len(words) * wordBytes)))
		target = shared.long_result
	}
	copy(unsafe.Slice((*int64)(unsafe.Pointer(target)), len(words)), words)
}
