package main

import (
	"fmt"
	"go/types"
	"reflect"
	"slices"
	"strings"

	"moego/pkg/frame"
)

// The types that frame.Serve knows by name.
const (
	viewType          = "moego/pkg/tensor.View"
	streamType        = "moego/pkg/cuda.Stream"
	currentStreamType = "moego/pkg/frame.CurrentStream"
	optionalType      = "moego/pkg/frame.Optional"
	noneType          = "moego/pkg/frame.None"
)

// Python's keywords, and the name of a method's first parameter.
var reservedNames = strings.Fields(`and as assert async await break class continue def del elif else except finally for
	from global if import in is lambda nonlocal not or pass raise return self try while with yield`)

type field struct {
	*types.Var
	tag reflect.StructTag
}

// typedStub is the stub of an entry that frame.Serve serves with these types.
func typedStub(arguments, result types.Type) (s stub, err error) {
	if !isStruct(arguments) {
		return s, fmt.Errorf("the arguments have type %v, but must be a struct", arguments)
	}
	fields := flattened(arguments)
	if len(fields) > frame.MaxArguments {
		return s, fmt.Errorf("there are %d arguments, but a frame holds %d", len(fields), frame.MaxArguments)
	}
	var names, further []string
	for i, f := range fields {
		name := frame.SnakeCase(f.Name())
		if slices.Contains(reservedNames, name) {
			name += "_"
		}
		if slices.Contains(names, name) {
			return s, fmt.Errorf("two fields are named %s", name)
		}
		names = append(names, name)

		if slice, ok := types.Unalias(f.Type()).(*types.Slice); ok && nameOf(slice.Elem()) == viewType && i == len(fields)-1 {
			further = []string{"*" + name + ": " + tensorAnnotation(f)}
			continue
		}
		annotation := parameterAnnotation(f)
		if annotation == "" {
			return s, fmt.Errorf("the field %s has type %v, which no argument in its place can have", f.Name(), f.Type())
		}
		s.parameters = append(s.parameters, name+": "+annotation)
	}
	s.parameters = slices.Concat(s.parameters, []string{"/"}, further)
	s.result, err = resultAnnotation(result)
	return s, err
}

// flattened lists the fields that take arguments.
func flattened(arguments types.Type) (fields []field) {
	group := arguments.Underlying().(*types.Struct)
	for i := range group.NumFields() {
		f := field{group.Field(i), reflect.StructTag(group.Tag(i))}
		switch name := nameOf(f.Type()); {
		case name == currentStreamType:
		case f.Embedded() && isStruct(f.Type()) && name != viewType && name != optionalType:
			fields = append(fields, flattened(f.Type())...)
		default:
			fields = append(fields, f)
		}
	}
	return fields
}

// parameterAnnotation is empty if no argument can have the field's type.
func parameterAnnotation(f field) string {
	switch nameOf(f.Type()) {
	case viewType:
		return tensorAnnotation(f)
	case streamType:
		return "int | None"
	case optionalType:
		if value := scalarAnnotation(valueOf(f.Type())); value != "" {
			return value + " | None"
		}
	}
	return scalarAnnotation(f.Type())
}

func tensorAnnotation(f field) string {
	if f.tag.Get("optional") == "true" {
		return "torch.Tensor | None"
	}
	return "torch.Tensor"
}

func scalarAnnotation(t types.Type) string {
	basic, ok := t.Underlying().(*types.Basic)
	switch {
	case !ok:
		return ""
	case basic.Info()&types.IsInteger != 0:
		return "int"
	}
	return map[types.BasicKind]string{types.Bool: "bool", types.Float64: "float", types.String: "str"}[basic.Kind()]
}

func resultAnnotation(t types.Type) (string, error) {
	switch nameOf(t) {
	case noneType:
		return "None", nil
	case optionalType:
		value, err := resultAnnotation(valueOf(t))
		return value + " | None", err
	}
	switch underlying := t.Underlying().(type) {
	case *types.Struct:
		return tupleAnnotation(underlying)
	case *types.Slice:
		if types.Identical(underlying.Elem(), types.Typ[types.Int]) {
			return "list[int]", nil
		}
		if pointer, ok := underlying.Elem().(*types.Pointer); ok && nameOf(pointer.Elem()) == viewType {
			return "list[TensorDescription]", nil
		}
	}
	if scalar := scalarAnnotation(t); scalar != "" && scalar != "float" {
		return scalar, nil
	}
	return "", fmt.Errorf("no result can have type %v", t)
}

func tupleAnnotation(result *types.Struct) (string, error) {
	if result.NumFields() == 0 {
		return "tuple[()]", nil
	}
	var items []string
	for f := range result.Fields() {
		item, err := resultAnnotation(f.Type())
		if err != nil {
			return "", err
		}
		items = append(items, item)
	}
	return "tuple[" + strings.Join(items, ", ") + "]", nil
}

// nameOf is a named type's package and name, without type arguments. It is empty for other types.
func nameOf(t types.Type) string {
	named, ok := types.Unalias(t).(*types.Named)
	if !ok || named.Obj().Pkg() == nil {
		return ""
	}
	return named.Obj().Pkg().Path() + "." + named.Obj().Name()
}

// valueOf is the T of a frame.Optional[T].
func valueOf(optional types.Type) types.Type {
	return types.Unalias(optional).(*types.Named).TypeArgs().At(0)
}

func isStruct(t types.Type) bool {
	_, ok := t.Underlying().(*types.Struct)
	return ok
}
