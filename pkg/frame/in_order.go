package frame

import (
	"fmt"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Frame is one call of an entry that has no argument struct. Its arguments are read in order, each under the name that
// the user knows it by. A reader returns a zero value for an argument of the wrong type, and Err reports the first such
// argument.
type Frame struct{ *inOrderCall }

type inOrderCall struct {
	shared        *sharedFrame
	argumentsRead int
	err           error
	text          Optional[string]
	results       [8]int
	resultCount   int
}

// ServeInOrder is Serve for an entry that reads its arguments itself. One that succeeds must have read every argument:
// one that is left over means that Python and Go disagree about their order.
func ServeInOrder(address int64, entry func(Frame) error) int64 {
	f := Frame{&inOrderCall{shared: at(address)}}
	err := Guard(func() error { return entry(f) })
	if given := int(f.shared.argument_count); err == nil && f.argumentsRead != given {
		err = fmt.Errorf("internal error in moego: an entry was given %d arguments, but takes %d", given, f.argumentsRead)
	}
	if err == nil {
		f.deliver()
	}
	return statusOf(f.shared, err)
}

func (f *Frame) deliver() {
	words := make([]int64, 0, 2+2*len(f.results))
	switch {
	case f.text.Present:
		words = appendText(append(words, textResult), f.text.Value)
	case f.resultCount == 0:
		words = append(words, noneResult)
	case f.resultCount > 1:
		words = append(words, tupleResult, int64(f.resultCount))
	}
	for _, value := range f.results[:f.resultCount] {
		words = append(words, intResult, int64(value))
	}
	deliver(f.shared, words)
}

// Err reports the first argument that could not be read.
func (f *Frame) Err() error { return f.err }

// Stream is PyTorch's current stream on the device of the first CUDA tensor.
func (f *Frame) Stream() cuda.Stream { return cuda.Stream(f.shared.stream) }

func (f *Frame) peek() *argument {
	if f.argumentsRead == int(f.shared.argument_count) {
		panic(fmt.Sprintf("an entry was given %d arguments, but takes more", f.shared.argument_count))
	}
	return &f.shared.arguments[f.argumentsRead]
}

func (f *Frame) take() *argument {
	next := f.peek()
	f.argumentsRead++
	return next
}

func (f *Frame) note(err error) {
	if f.err == nil {
		f.err = err
	}
}

// SkipNone moves past the next argument if it is None, and says whether it did.
func (f *Frame) SkipNone() bool {
	none := f.peek().kind == noneArgument
	if none {
		f.argumentsRead++
	}
	return none
}

// Int reads an integer.
func (f *Frame) Int(name string) (value int) {
	f.note(readInteger(f.take(), name, integerType{bytes: wordBytes, signed: true}, unsafe.Pointer(&value)))
	return value
}

// Bool reads a flag.
func (f *Frame) Bool(name string) bool {
	value, err := readBool(f.take(), name)
	f.note(err)
	return value
}

// Float reads a float or an integer.
func (f *Frame) Float(name string) float64 {
	value, err := readFloat(f.take(), name)
	f.note(err)
	return value
}

// Text reads a string.
func (f *Frame) Text(name string) string {
	value, err := new(reader).readText(f.take(), name, 0)
	f.note(err)
	return value
}

// Tensor reads a tensor.
func (f *Frame) Tensor(name string) (view tensor.View) {
	f.note(readTensor(f.take(), name, &view))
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
		f.results[f.resultCount] = value
		f.resultCount++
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
func (f *Frame) ReturnText(text string) { f.text = Some(text) }
