package frame

import (
	"errors"
	"reflect"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

const currentStream = 77

type (
	shape   []int  // stands for a float32 CPU tensor
	refused string // stands for a tensor that Python has refused, for this reason
)

// set assigns a field of frame.h, whose C type a test cannot name.
func set[T ~int32 | ~int64 | ~uint8 | ~uint16 | ~float64, V int | float64](field *T, value V) {
	*field = T(value)
}

// frameOf does the shim's work.
func frameOf(values ...any) *sharedFrame {
	shared := &sharedFrame{stream: currentStream}
	set(&shared.argument_count, len(values))
	for i, value := range values {
		describe(value, &shared.arguments[i])
	}
	return shared
}

func describe(value any, a *argument) {
	switch v := value.(type) {
	case nil:
		a.kind = noneArgument
	case bool:
		a.kind = boolArgument
		if v {
			a.integer = 1
		}
	case int:
		a.kind = intArgument
		set(&a.integer, v)
	case float64:
		a.kind = floatArgument
		set(&a.real, v)
	case string:
		a.kind, a.data = textArgument, unsafe.Pointer(unsafe.StringData(v))
		set(&a.integer, len(v))
	case refused:
		describe(string(v), a)
		a.kind = refusedTensorArgument
	case shape:
		a.kind, a.device_type, a.dtype_code, a.dtype_bits, a.dtype_lanes = tensorArgument, 1, 2, 32, 1
		set(&a.dims, len(v))
		for i, size := range v[:min(len(v), tensor.MaxDims)] {
			set(&a.shape[i], size)
		}
	}
}

func serve[A, R any](shared *sharedFrame, entry func(*A) (R, error)) int64 {
	escaped = shared
	defer runtime.KeepAlive(shared)
	return Serve(int64(uintptr(unsafe.Pointer(shared))), entry)
}

var escaped *sharedFrame // puts frames on the heap, where their addresses do not change

func messageOf(shared *sharedFrame) string {
	var message []byte
	for next := unsafe.Pointer(shared.message); *(*byte)(next) != 0; next = unsafe.Add(next, 1) {
		message = append(message, *(*byte)(next))
	}
	return string(message)
}

func resultOf[R any](t *testing.T, value R, words int) []int64 {
	shared := frameOf()
	require.EqualValues(t, statusOK, serve(shared, func(*struct{}) (R, error) { return value, nil }))
	first := &shared.result[0]
	if shared.long_result != nil {
		first = shared.long_result
	}
	return unsafe.Slice((*int64)(unsafe.Pointer(first)), words)
}

type (
	form  int32
	sizes struct {
		NumSMs int
		Form   form
	}
	everything struct {
		X      tensor.View
		Scales tensor.View `name:"x[1]" optional:"true"`
		sizes
		Current CurrentStream
		UseFP8  bool
		Limit   float64
		Expr    string
		Layer   Optional[int]
		Stream  cuda.Stream
		Outputs []tensor.View
	}
)

func allGiven() []any {
	return []any{shape{2, 3}, shape{2}, 132, -3, true, 1.5, "bmk", 0, 5, shape{4}, shape{5}}
}

func TestArgumentsFillTheirFields(t *testing.T) {
	view := func(name string, sizes ...int) tensor.View {
		v := tensor.View{Name: name, Dims: len(sizes), DType: tensor.Float32, Device: tensor.CPU}
		copy(v.Shape[:], sizes)
		return v
	}
	expect := func(wanted everything, values ...any) {
		assert.EqualValues(t, statusOK, serve(frameOf(values...), func(a *everything) (None, error) {
			assert.ElementsMatch(t, wanted.Outputs, a.Outputs)
			wanted.Outputs = a.Outputs
			assert.Equal(t, wanted, *a)
			return None{}, nil
		}))
	}
	expect(everything{
		X: view("x", 2, 3), Scales: view("x[1]", 2), sizes: sizes{132, -3}, Current: currentStream, UseFP8: true, Limit: 1.5,
		Expr: "bmk", Layer: Some(0), Stream: 5, Outputs: []tensor.View{view("outputs", 4), view("outputs", 5)},
	}, allGiven()...)
	// Nothing is left of the call before.
	expect(everything{X: view("x"), Current: currentStream, UseFP8: true, Limit: 2, Stream: currentStream},
		shape{}, nil, 0, 0, 1, 2, "", nil, nil)
}

func TestAnArgumentThatDoesNotFitStopsTheCall(t *testing.T) {
	for _, c := range []struct {
		position int
		value    any
		status   int64
		message  string
	}{
		{0, nil, statusTypeError, "x has type None, but must be of type torch.Tensor"},
		{0, refused("is lazily negated"), statusTypeError, "x is lazily negated"},
		{0, make(shape, 7), statusRuntimeError, "x has 7 dimensions, but may have at most 6"},
		{1, 1, statusTypeError, "x[1] has type int, but must be of type torch.Tensor"},
		{2, true, statusTypeError, "num_sms has type bool, but must be of type int"},
		{3, 1 << 31, statusRuntimeError, "form is 2147483648, which is out of range"},
		{4, 2, statusTypeError, "use_fp8 is 2, but must be a bool, 0 or 1"},
		{4, nil, statusTypeError, "use_fp8 has type None, but must be of type bool"},
		{5, "1", statusTypeError, "limit has type str, but must be of type float"},
		{6, shape{1}, statusTypeError, "expr has type torch.Tensor, but must be of type str"},
		{7, 1.0, statusTypeError, "layer has type float, but must be of type int"},
		{8, false, statusTypeError, "stream has type bool, but must be of type int"},
		{10, nil, statusTypeError, "outputs has type None, but must be of type torch.Tensor"},
	} {
		values := allGiven()
		values[c.position] = c.value
		shared := frameOf(values...)
		assert.Equal(t, c.status, serve(shared, func(*everything) (None, error) { panic("the entry was run") }))
		assert.Equal(t, c.message, messageOf(shared))
	}
}

func TestArgumentsAreCounted(t *testing.T) {
	for message, shared := range map[string]*sharedFrame{
		"given 1 arguments, but takes 2": frameOf(1), "given 3 arguments, but takes 2": frameOf(1, 2, 3),
	} {
		assert.EqualValues(t, statusRuntimeError, serve(shared, func(*sizes) (None, error) { return None{}, nil }))
		assert.Contains(t, messageOf(shared), message)
	}
	shared := frameOf()
	serve(shared, func(*everything) (None, error) { return None{}, nil })
	assert.Contains(t, messageOf(shared), "given 0 arguments, but takes 9 or more")
}

type pairOrPlain struct {
	IsPair bool
	X      tensor.View
}

func (a *pairOrPlain) Rename(name string) string {
	if a.IsPair {
		return name + "[0]"
	}
	return name
}

func TestEarlierArgumentsCanRenameOneInAnError(t *testing.T) {
	shared := frameOf(true, 1)
	serve(shared, func(*pairOrPlain) (None, error) { return None{}, nil })
	assert.Equal(t, "x[0] has type int, but must be of type torch.Tensor", messageOf(shared))
}

type missing struct{ error }

func (missing) Missing() (ranks, dead []int) { return []int{1, 2}, []int{2} }

func TestErrorsChooseTheirException(t *testing.T) {
	for _, c := range []struct {
		err     error
		status  int64
		message string
	}{
		{errors.New("bad"), statusRuntimeError, "bad"},
		{Require(&tensor.View{}, "d[1]"), statusTypeError, "d[1] has type None, but must be of type torch.Tensor"},
		{missing{errors.New("late")}, statusMissingRanks, `["late",[1,2],[2]]`},
	} {
		shared := frameOf()
		assert.Equal(t, c.status, serve(shared, func(*struct{}) (int, error) { return 0, c.err }))
		assert.Equal(t, c.message, messageOf(shared))
	}
	shared := frameOf()
	assert.EqualValues(t, statusRuntimeError, serve(shared, func(*struct{}) (int, error) { panic("oops") }))
	assert.Contains(t, messageOf(shared), "internal error in moego: oops")
}

func TestResults(t *testing.T) {
	view := tensor.Of("x", []float32{}, tensor.Float32, 2, 3)
	wanted := []int64{
		tupleResult, 9,
		noneResult,
		boolResult, 1,
		intResult, -3,
		intResult, 1 << 31,
		textResult, 2, 'a' | 'b'<<8,
		noneResult,
		intResult, 0,
		intsResult, 2, 4, 5,
		tensorsResult, 1, int64(tensor.Float32), 2, 2, 3, 3, 1, 1, 'x',
	}
	assert.Equal(t, wanted, resultOf(t, struct {
		Nothing        None
		Done           bool
		Form           form
		DType          tensor.DType
		Text           string
		Absent, Ticket Optional[int]
		Counts         []int
		Outputs        []*tensor.View
	}{None{}, true, -3, 1 << 31, "ab", Optional[int]{}, Some(0), []int{4, 5}, []*tensor.View{&view}}, len(wanted)))
}

func TestALongResultLeavesTheFrame(t *testing.T) {
	counts := make([]int, 5000)
	counts[4999] = 7
	words := resultOf(t, counts, 5002)
	assert.Equal(t, []int64{intsResult, 5000, 7}, []int64{words[0], words[1], words[5001]})
}

func TestServingAllocatesNothing(t *testing.T) {
	shared, views := frameOf(allGiven()...), make([]*tensor.View, 1)
	// Under the race detector a pool drops items at random, so this takes the best of several calls.
	fewest := 1.0
	for range 20 {
		fewest = min(fewest, testing.AllocsPerRun(1, func() {
			serve(shared, func(a *everything) ([]*tensor.View, error) {
				views[0] = &a.X
				return views, nil
			})
		}))
	}
	assert.Zero(t, fewest)
}

func TestUnservableTypesPanic(t *testing.T) {
	assert.Panics(t, func() { parametersOf(reflect.TypeFor[struct{ Limit float32 }]()) })
	assert.Panics(t, func() { parametersOf(reflect.TypeFor[struct{ A, B []tensor.View }]()) })
	assert.Panics(t, func() { resultTypeOf(reflect.TypeFor[[]string](), 0) })
}

func TestSnakeCase(t *testing.T) {
	for name, wanted := range map[string]string{
		"X": "x", "NumSMs": "num_sms", "SMsInUse": "sms_in_use", "AScales": "a_scales", "BufferID": "buffer_id",
		"UseUE8M0ForSF": "use_ue8m0_for_sf", "BF16Logits": "bf16_logits", "TopK": "top_k", "packedKGrouped": "packed_k_grouped",
	} {
		assert.Equal(t, wanted, SnakeCase(name))
	}
}
