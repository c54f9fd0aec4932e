package frame

// #include "frame.h"
import "C"

import (
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Go's names for what frame.h declares, since tests cannot import "C".
type (
	sharedFrame = C.Frame
	argument    = C.Argument
)

const (
	noneArgument          = C.ARGUMENT_NONE
	boolArgument          = C.ARGUMENT_BOOL
	intArgument           = C.ARGUMENT_INT
	floatArgument         = C.ARGUMENT_FLOAT
	textArgument          = C.ARGUMENT_TEXT
	tensorArgument        = C.ARGUMENT_TENSOR
	refusedTensorArgument = C.ARGUMENT_REFUSED_TENSOR
	otherArgument         = C.ARGUMENT_OTHER
)

// MaxArguments is the most arguments that a call can have.
const MaxArguments = C.FRAME_MAX_ARGUMENTS

// argumentError is an argument that does not fit its field.
type argumentError struct {
	name, complaint string
	isTypeError     bool // in Python, or else a RuntimeError
}

func (e *argumentError) Error() string { return e.name + " " + e.complaint }

// WrongType is Python's TypeError for an argument.
func WrongType(name, got, wanted string) error {
	return &argumentError{name, fmt.Sprintf("has type %s, but must be of type %s", got, wanted), true}
}

// reader fills argument structs of one type, and keeps what the next call can use again.
type reader struct {
	texts   []string      // the last value of each string field, by its position
	further []tensor.View // the memory of the []tensor.View field
}

// read fills the struct at fields, which must be zero.
func (r *reader) read(p *parameters, shared *sharedFrame, fields unsafe.Pointer) error {
	given := shared.arguments[:shared.argument_count]
	if err := p.checkCount(len(given)); err != nil {
		return err
	}
	for i := range p.fixed {
		parameter, a := &p.fixed[i], &given[i]
		if a.kind == noneArgument && parameter.optional {
			continue
		}
		var err error
		switch field := unsafe.Add(fields, parameter.offset); parameter.kind {
		case tensorParameter:
			err = readTensor(a, parameter.name, (*tensor.View)(field))
		case integerParameter:
			err = readInteger(a, parameter.name, parameter.integer, field)
		case boolParameter:
			*(*bool)(field), err = readBool(a, parameter.name)
		case floatParameter:
			*(*float64)(field), err = readFloat(a, parameter.name)
		case textParameter:
			*(*string)(field), err = r.readText(a, parameter.name, i)
		case streamParameter:
			*(*cuda.Stream)(field), err = readStream(a, parameter.name, shared)
		}
		if err != nil {
			return err
		}
		if parameter.hasPresent {
			*(*bool)(unsafe.Add(fields, parameter.presentOffset)) = true
		}
	}
	for _, offset := range p.currentStreams {
		*(*CurrentStream)(unsafe.Add(fields, offset)) = CurrentStream(shared.stream)
	}
	if p.further == nil {
		return nil
	}
	return r.readFurther(p.further, given[len(p.fixed):], (*[]tensor.View)(unsafe.Add(fields, p.further.offset)))
}

// checkCount fails only if Python and Go disagree about an entry.
func (p *parameters) checkCount(given int) error {
	if given == len(p.fixed) || given > len(p.fixed) && p.further != nil {
		return nil
	}
	orMore := ""
	if p.further != nil {
		orMore = " or more"
	}
	return fmt.Errorf("internal error in moego: an entry was given %d arguments, but takes %d%s", given, len(p.fixed), orMore)
}

func (r *reader) readFurther(p *parameter, given []argument, field *[]tensor.View) error {
	r.further = slices.Grow(r.further[:0], len(given))[:len(given)]
	for i := range given {
		if given[i].kind == noneArgument && p.optional {
			continue
		}
		if err := readTensor(&given[i], p.name, &r.further[i]); err != nil {
			return err
		}
	}
	*field = slices.Clip(r.further)
	return nil
}

// readText copies the text, since an entry may keep it. One that is the same as last time needs no new copy.
func (r *reader) readText(a *argument, name string, position int) (string, error) {
	if a.kind != textArgument {
		return "", mismatch(a, name, "str")
	}
	if position >= len(r.texts) {
		r.texts = append(r.texts, make([]string, position+1-len(r.texts))...)
	}
	if text := borrowText(a); text != r.texts[position] {
		r.texts[position] = strings.Clone(text)
	}
	return r.texts[position], nil
}

func borrowText(a *argument) string { return unsafe.String((*byte)(a.data), a.integer) }

func readInteger(a *argument, name string, t integerType, field unsafe.Pointer) error {
	if a.kind != intArgument {
		return mismatch(a, name, "int")
	}
	if !t.store(field, int64(a.integer)) {
		return &argumentError{name: name, complaint: fmt.Sprintf("is %d, which is out of range", a.integer)}
	}
	return nil
}

func readBool(a *argument, name string) (bool, error) {
	if a.kind != boolArgument && a.kind != intArgument {
		return false, mismatch(a, name, "bool")
	}
	if a.integer != 0 && a.integer != 1 {
		return false, &argumentError{name, fmt.Sprintf("is %d, but must be a bool, 0 or 1", a.integer), true}
	}
	return a.integer == 1, nil
}

func readFloat(a *argument, name string) (float64, error) {
	switch a.kind {
	case floatArgument:
		return float64(a.real), nil
	case intArgument:
		return float64(a.integer), nil
	}
	return 0, mismatch(a, name, "float")
}

func readStream(a *argument, name string, shared *sharedFrame) (cuda.Stream, error) {
	switch a.kind {
	case noneArgument:
		return cuda.Stream(shared.stream), nil
	case intArgument:
		return cuda.Stream(a.integer), nil
	}
	return 0, mismatch(a, name, "int")
}

// readTensor fills a view that is zero.
func readTensor(a *argument, name string, view *tensor.View) error {
	switch {
	case a.kind == refusedTensorArgument:
		return &argumentError{name, strings.Clone(borrowText(a)), true}
	case a.kind != tensorArgument:
		return mismatch(a, name, "torch.Tensor")
	case a.dims > tensor.MaxDims:
		return &argumentError{name: name, complaint: fmt.Sprintf("has %d dimensions, but may have at most %d", a.dims, tensor.MaxDims)}
	}
	view.Name, view.Data, view.Dims = name, a.data, int(a.dims)
	view.DType = tensor.DTypeOf(uint8(a.dtype_code), uint8(a.dtype_bits), uint16(a.dtype_lanes))
	view.Device = tensor.DeviceOf(int(a.device_type), int(a.device_index))
	for i := range view.Dims {
		view.Shape[i], view.Strides[i] = int(a.shape[i]), int(a.strides[i])
	}
	return nil
}

var typeNames = [...]string{
	noneArgument: "None", boolArgument: "bool", intArgument: "int", floatArgument: "float", textArgument: "str",
	tensorArgument: "torch.Tensor", refusedTensorArgument: "torch.Tensor",
}

func mismatch(a *argument, name, wanted string) error {
	if a.kind == otherArgument {
		return WrongType(name, C.GoString(&a.type_name[0]), wanted)
	}
	return WrongType(name, typeNames[a.kind], wanted)
}
