package frame

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"unicode"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

type parameterKind int

const (
	integerParameter parameterKind = iota
	boolParameter
	floatParameter
	textParameter
	tensorParameter
	streamParameter
)

// parameter is a field that takes an argument. Offsets are in bytes, from the start of the argument struct.
type parameter struct {
	kind          parameterKind
	optional      bool // None leaves the field zero
	hasPresent    bool // the field is an Optional
	integer       integerType
	offset        uintptr
	presentOffset uintptr
	name          string
}

// parameters says where an argument struct keeps each argument.
type parameters struct {
	fixed          []parameter
	further        *parameter // the []tensor.View, if there is one
	currentStreams []uintptr  // the offsets of the CurrentStream fields
}

// parametersOf panics if Serve cannot fill the struct.
func parametersOf(arguments reflect.Type) (p parameters) {
	p.addFields(arguments, 0)
	return p
}

func (p *parameters) addFields(arguments reflect.Type, start uintptr) {
	for field := range arguments.Fields() {
		offset := start + field.Offset
		isGroup := field.Type.Kind() == reflect.Struct && field.Type != reflect.TypeFor[tensor.View]() && !isOptional(field.Type)
		switch {
		case field.Type == reflect.TypeFor[CurrentStream]():
			p.currentStreams = append(p.currentStreams, offset)
		case field.Anonymous && isGroup:
			p.addFields(field.Type, offset)
		case p.further != nil:
			panic(fmt.Sprintf("the field %s follows a []tensor.View, which must be last", field.Name))
		case field.Type == reflect.TypeFor[[]tensor.View]():
			p.further = new(parameterOf(field, field.Type.Elem(), offset))
		default:
			p.fixed = append(p.fixed, parameterOf(field, field.Type, offset))
		}
	}
}

func parameterOf(field reflect.StructField, t reflect.Type, offset uintptr) parameter {
	p := parameter{name: cmp.Or(field.Tag.Get("name"), SnakeCase(field.Name)), offset: offset}
	if isOptional(t) {
		p.optional, p.hasPresent, p.presentOffset = true, true, offset+t.Field(1).Offset
		t = t.Field(0).Type
	}
	switch {
	case t == reflect.TypeFor[tensor.View]() && !p.hasPresent:
		p.kind, p.optional = tensorParameter, field.Tag.Get("optional") == "true"
	case t == reflect.TypeFor[cuda.Stream]():
		p.kind = streamParameter
	case isInteger(t):
		p.kind, p.integer = integerParameter, integerTypeOf(t)
	case t.Kind() == reflect.Bool:
		p.kind = boolParameter
	case t.Kind() == reflect.Float64:
		p.kind = floatParameter
	case t.Kind() == reflect.String:
		p.kind = textParameter
	default:
		panic(fmt.Sprintf("the field %s has type %v, which no argument can have", field.Name, field.Type))
	}
	return p
}

func isOptional(t reflect.Type) bool {
	return t.PkgPath() == reflect.TypeFor[None]().PkgPath() && strings.HasPrefix(t.Name(), "Optional[")
}

// SnakeCase is Python's spelling of a Go name. Initialisms stay whole: NumSMs is num_sms, and UseFP8 is use_fp8.
func SnakeCase(name string) string {
	letters := []rune(name)
	isLower := func(i int) bool { return i < len(letters) && unicode.IsLower(letters[i]) }
	var snake strings.Builder
	for i, letter := range letters {
		isPlural := isLower(i+1) && letters[i+1] == 's' && !isLower(i+2)
		if i > 0 && unicode.IsUpper(letter) && (isLower(i-1) || isLower(i+1) && !isPlural) {
			snake.WriteByte('_')
		}
		snake.WriteRune(unicode.ToLower(letter))
	}
	return snake.String()
}
