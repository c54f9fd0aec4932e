// Package frame is Go's side of the call frame that the C shim fills. Serve hands an entry point the frame's arguments
// as a struct, and hands its result back.
package frame

// #include "frame.h"
import "C"

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"runtime/debug"
	"sync"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// None is the result of an entry that returns nothing.
type None struct{}

// Optional is an argument or a result that may be None. T is an integer, a bool, a float64 or a string.
type Optional[T any] struct {
	Value   T
	Present bool
}

// Some is the Optional that holds value.
func Some[T any](value T) Optional[T] { return Optional[T]{Value: value, Present: true} }

// CurrentStream is a field that takes no argument: PyTorch's current stream on the device of the first CUDA tensor.
type CurrentStream cuda.Stream

// Renamer is an argument struct in which the user's name for an argument depends on earlier ones. Serve asks it only
// to word an error, when just those earlier fields are filled.
type Renamer interface{ Rename(name string) string }

// Serve runs an entry point on the frame at address, and returns its status.
//
// The fields of the struct A are the positional arguments, with embedded structs flattened in place:
//
//	int, or any integer type   an int, which a bool is not: it may be a flag that has moved to this place
//	bool                       a bool, 0 or 1
//	float64                    a float or an int
//	string                     a str
//	Optional[T]                one of the above, or None
//	tensor.View                a tensor; with the tag `optional:"true"` also None, for the absent view
//	cuda.Stream                a stream's handle, or None for the CurrentStream
//	CurrentStream              no argument
//	[]tensor.View              all further arguments, so it comes last
//
// Errors and views carry the name in the tag `name:"x[1]"`, or else the field's in snake case. If an argument does not
// fit, entry is not run. Later calls reuse the struct and its slice, so entry must keep no pointer into them, though
// its result may.
//
// R is one of:
//
//	None                              None
//	any integer type, bool, string    an int, a bool, a str
//	Optional[T]                       one of those, or None
//	[]int                             a list
//	[]*tensor.View                    a list of (name, shape, strides, dtype), for Python to allocate
//	a struct of these                 a tuple
func Serve[A, R any](address int64, entry func(*A) (R, error)) int64 {
	shared := at(address)
	return statusOf(shared, Guard(func() error {
		s := signatureOf[A, R]()
		c := s.calls.Get().(*call[A, R])
		err := c.run(s, shared, entry)
		c.forget()
		s.calls.Put(c)
		return err
	}))
}

// signature is what reflection finds out, once, about an entry's types.
type signature struct {
	parameters parameters
	result     resultType
	calls      sync.Pool // of *call[A, R], which would otherwise escape to the heap each time
}

var signatures sync.Map // by the type of the call

func signatureOf[A, R any]() *signature {
	key := reflect.TypeFor[*call[A, R]]()
	if known, ok := signatures.Load(key); ok {
		return known.(*signature)
	}
	s := &signature{parameters: parametersOf(reflect.TypeFor[A]()), result: resultTypeOf(reflect.TypeFor[R](), 0)}
	s.calls.New = func() any { return new(call[A, R]) }
	signatures.Store(key, s)
	return s
}

// call is the memory that serving one call needs.
type call[A, R any] struct {
	arguments A
	result    R
	reader    reader
	words     []int64 // the result, as the shim reads it
}

func (c *call[A, R]) run(s *signature, shared *C.Frame, entry func(*A) (R, error)) (err error) {
	if err := c.reader.read(&s.parameters, shared, unsafe.Pointer(&c.arguments)); err != nil {
		return renamed(err, &c.arguments)
	}
	if c.result, err = entry(&c.arguments); err != nil {
		return err
	}
	c.words = s.result.appendValue(c.words[:0], unsafe.Pointer(&c.result))
	deliver(shared, c.words)
	return nil
}

// forget drops the pointers to Python's memory, and leaves the zeros that stand for None in the next call.
func (c *call[A, R]) forget() {
	var (
		noArguments A
		noResult    R
	)
	c.arguments, c.result = noArguments, noResult
	clear(c.reader.further)
}

func renamed(err error, arguments any) error {
	var bad *argumentError
	if renamer, ok := arguments.(Renamer); ok && errors.As(err, &bad) {
		bad.name = renamer.Rename(bad.name)
	}
	return err
}

func at(address int64) *C.Frame { return *(**C.Frame)(unsafe.Pointer(&address)) }

// MustReleaseGIL says whether even an entry named Fast* has to let other Python threads run during this call.
func MustReleaseGIL(address int64) bool { return at(address).must_release_gil != 0 }

// Guard turns a panic into an error, since it would end the interpreter's process.
func Guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("internal error in moego: %v\n%s", cause, debug.Stack())
		}
	}()
	return work()
}

// missingRanks becomes a MissingRanksError in Python.
type missingRanks interface{ Missing() (ranks, dead []int) }

const (
	statusOK           = C.STATUS_OK
	statusRuntimeError = C.STATUS_RUNTIME_ERROR
	statusTypeError    = C.STATUS_TYPE_ERROR
	statusMissingRanks = C.STATUS_MISSING_RANKS
)

// statusOf also leaves the error's message in the frame.
func statusOf(shared *C.Frame, err error) int64 {
	if err == nil {
		return statusOK
	}
	if missing := missingRanks(nil); errors.As(err, &missing) {
		ranks, dead := missing.Missing()
		text, _ := json.Marshal([]any{err.Error(), ranks, dead}) // which cannot fail for these types
		shared.message = C.CString(string(text))
		return statusMissingRanks
	}
	shared.message = C.CString(err.Error())
	if bad := (*argumentError)(nil); errors.As(err, &bad) && bad.isTypeError {
		return statusTypeError
	}
	return statusRuntimeError
}

// Require is for tensors that only some calls of an entry may leave out. It returns the error that Serve would have
// given for an absent view, had its field not been optional.
func Require(view *tensor.View, name string) error {
	if view.Present() {
		return nil
	}
	return WrongType(name, "None", "torch.Tensor")
}
