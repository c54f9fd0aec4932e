// Package frame is Go's side of the call frame that the C shim fills.
package frame

// #include "frame.h"
import "C"

import (
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Frame is one call from Python. Its arguments are read in order, each under the name that the user knows it by.
// A reader returns a zero value for an argument of the wrong type, and Err reports the first such argument.
type Frame struct {
	shared *C.Frame
	err    error
}

// typeError becomes a TypeError in Python, missingRanks a MissingRanksError, and every other error a RuntimeError.
type (
	typeError    struct{ error }
	missingRanks interface{ Missing() (ranks, dead []int) }
)

func at(address int64) *C.Frame { return *(**C.Frame)(unsafe.Pointer(&address)) }

// MustReleaseGIL says whether even an entry named Fast* has to let other Python threads run during this call.
func MustReleaseGIL(address int64) bool { return at(address).must_release_gil != 0 }

// Serve runs an entry point on the frame at address, and returns its status. An entry that succeeds must have read every
// argument: one that is left over means that Python and Go disagree about their order.
func Serve(address int64, entry func(Frame) error) int64 {
	shared := at(address)
	shared.arguments_read = 0
	if err := Guard(func() error { return entry(Frame{shared: shared}) }); err != nil {
		return fail(shared, err)
	}
	if shared.arguments_read != shared.argument_count {
		return fail(shared, fmt.Errorf("internal error in moego: an entry was given %d arguments, but takes %d",
			shared.argument_count, shared.arguments_read))
	}
	return C.STATUS_OK
}

// Guard turns a panic into an error, since it would end the interpreter's process.
func Guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("internal error in moego: %v\n%s", cause, debug.Stack())
		}
	}()
	return work()
}

func fail(shared *C.Frame, err error) int64 {
	if missing := missingRanks(nil); errors.As(err, &missing) {
		ranks, dead := missing.Missing()
		text, _ := json.Marshal([]any{err.Error(), ranks, dead}) // which cannot fail for these types
		shared.text = C.CString(string(text))
		return C.STATUS_MISSING_RANKS
	}
	shared.text = C.CString(err.Error())
	if errors.As(err, new(typeError)) {
		return C.STATUS_TYPE_ERROR
	}
	return C.STATUS_RUNTIME_ERROR
}

// Err reports the first argument that could not be read.
func (f *Frame) Err() error { return f.err }

// Stream is PyTorch's current stream on the device of the first CUDA tensor.
func (f *Frame) Stream() cuda.Stream { return cuda.Stream(f.shared.stream) }

func (f *Frame) peek() *C.Argument {
	if f.shared.arguments_read == f.shared.argument_count {
		panic(fmt.Sprintf("an entry was given %d arguments, but takes more", f.shared.argument_count))
	}
	return &f.shared.arguments[f.shared.arguments_read]
}

func (f *Frame) take(name string, kind C.int32_t) *C.Argument {
	argument := f.peek()
	f.shared.arguments_read++
	if argument.kind == kind {
		return argument
	}
	if argument.kind == C.ARGUMENT_REFUSED_TENSOR && kind == C.ARGUMENT_TENSOR {
		f.reject(typeError{fmt.Errorf("%s %s", name, textOf(argument))})
		return nil
	}
	kinds := [...]string{
		C.ARGUMENT_NONE: "None", C.ARGUMENT_BOOL: "bool", C.ARGUMENT_INT: "int", C.ARGUMENT_FLOAT: "float",
		C.ARGUMENT_TEXT: "str", C.ARGUMENT_TENSOR: "torch.Tensor", C.ARGUMENT_REFUSED_TENSOR: "torch.Tensor",
		C.ARGUMENT_OTHER: "",
	}
	got := kinds[argument.kind]
	if argument.kind == C.ARGUMENT_OTHER {
		got = C.GoString(&argument.type_name[0])
	}
	f.reject(typeError{fmt.Errorf("%s has type %s, but must be of type %s", name, got, kinds[kind])})
	return nil
}

func (f *Frame) reject(err error) {
	if f.err == nil {
		f.err = err
	}
}

// SkipNone moves past the next argument if it is None, and says whether it did.
func (f *Frame) SkipNone() bool {
	none := f.peek().kind == C.ARGUMENT_NONE
	if none {
		f.shared.arguments_read++
	}
	return none
}

// Int reads an integer, which a bool is not: it may be a flag that has moved to this place.
func (f *Frame) Int(name string) int {
	if argument := f.take(name, C.ARGUMENT_INT); argument != nil {
		return int(argument.integer)
	}
	return 0
}

// Bool reads a flag, which may also arrive as 0 or 1.
func (f *Frame) Bool(name string) bool {
	if f.peek().kind != C.ARGUMENT_INT {
		argument := f.take(name, C.ARGUMENT_BOOL)
		return argument != nil && argument.integer != 0
	}
	value := f.Int(name)
	if value != 0 && value != 1 {
		f.reject(typeError{fmt.Errorf("%s is %d, but must be a bool, 0 or 1", name, value)})
	}
	return value == 1
}

// Float reads a float or an integer.
func (f *Frame) Float(name string) float64 {
	if f.peek().kind == C.ARGUMENT_INT {
		return float64(f.Int(name))
	}
	if argument := f.take(name, C.ARGUMENT_FLOAT); argument != nil {
		return float64(argument.real)
	}
	return 0
}

// Text reads a string.
func (f *Frame) Text(name string) string {
	if argument := f.take(name, C.ARGUMENT_TEXT); argument != nil {
		return textOf(argument)
	}
	return ""
}

func textOf(argument *C.Argument) string {
	return C.GoStringN((*C.char)(argument.data), C.int(argument.integer))
}

// Tensor reads a tensor.
func (f *Frame) Tensor(name string) tensor.View {
	argument := f.take(name, C.ARGUMENT_TENSOR)
	if argument == nil {
		return tensor.View{}
	}
	if argument.dims > tensor.MaxDims {
		f.reject(fmt.Errorf("%s has %d dimensions, but may have at most %d", name, argument.dims, tensor.MaxDims))
		return tensor.View{}
	}
	view := tensor.View{
		Name:   name,
		Data:   argument.data,
		Dims:   int(argument.dims),
		DType:  tensor.DTypeOf(uint8(argument.dtype_code), uint8(argument.dtype_bits), uint16(argument.dtype_lanes)),
		Device: tensor.DeviceOf(int(argument.device_type), int(argument.device_index)),
	}
	for i := range view.Dims {
		view.Shape[i], view.Strides[i] = int(argument.shape[i]), int(argument.strides[i])
	}
	return view
}

// OptionalTensor reads a tensor, or None as the absent view.
func (f *Frame) OptionalTensor(name string) tensor.View {
	if f.SkipNone() {
		return tensor.View{}
	}
	return f.Tensor(name)
}

// Return appends integers to the call's result.
func (f *Frame) Return(values ...int) {
	for _, value := range values {
		f.shared.results[f.shared.result_count] = C.int64_t(value)
		f.shared.result_count++
	}
}

// ReturnBool appends a flag to the call's result.
func (f *Frame) ReturnBool(value bool) {
	if value {
		f.Return(1)
	} else {
		f.Return(0)
	}
}

// ReturnText makes a string the call's result.
func (f *Frame) ReturnText(text string) { f.shared.text = C.CString(text) }
