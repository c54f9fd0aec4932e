package jit

// A struct that Go passes to a kernel is declared once, in Go. The CUDA source writes STRUCT(Params), or to add methods
//
//	struct Params {
//	  FIELDS(Params);
//	};
//
// A field `rowStride int` becomes `i64 row_stride`. An address is a uint64 whose tag gives its type,
// such as `cuda:"const float*"`. A field of a named type has that name in CUDA too, with a capital, unless its tag says otherwise.

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// Structs has a value of each Go struct that a program's sources may declare, by its name in CUDA. Those that they
// contain come with them. A nil pointer can stand for a large one.
type Structs map[string]any

var (
	basicTypes = map[string]string{
		"bool": "bool", "uint8": "u8", "int32": "int", "uint32": "u32", "int": "i64", "int64": "i64", "uint64": "u64", "float32": "float",
		"atomic.Uint32": "u32", "atomic.Uint64": "u64",
	}
	innerCapital = regexp.MustCompile(`\B[A-Z]`)
)

type cudaField struct {
	typeName, name, lengths string
	offset                  uintptr
	element                 reflect.Type // without the lengths
}

// cudaFields has an embedded struct's fields in its place.
func cudaFields(goStruct reflect.Type, offset uintptr) (fields []cudaField) {
	for i := range goStruct.NumField() {
		if field := goStruct.Field(i); field.Anonymous {
			fields = append(fields, cudaFields(field.Type, offset+field.Offset)...)
		} else {
			fields = append(fields, cudaFieldOf(field, offset+field.Offset))
		}
	}
	return fields
}

// snakeCase starts a word at each capital, as in `readsBOnce`, but takes ID for one word.
func snakeCase(name string) string {
	return strings.ToLower(innerCapital.ReplaceAllString(strings.ReplaceAll(name, "ID", "Id"), "_$0"))
}

func cudaFieldOf(goField reflect.StructField, offset uintptr) cudaField {
	field := cudaField{name: snakeCase(goField.Name), offset: offset, element: goField.Type}
	if goField.Name == "_" {
		field.name = fmt.Sprintf("padding_at_%d", offset)
	}
	for field.element.Kind() == reflect.Array && field.element.Name() == "" {
		field.lengths += fmt.Sprintf("[%d]", field.element.Len())
		field.element = field.element.Elem()
	}
	goName := field.element.Name()
	switch tag := goField.Tag.Get("cuda"); {
	case tag != "":
		field.typeName = tag
	case basicTypes[field.element.String()] != "":
		field.typeName = basicTypes[field.element.String()]
	case field.element.PkgPath() != "":
		field.typeName = strings.ToUpper(goName[:1]) + goName[1:]
	default:
		panic(fmt.Sprintf("field %s has type %v, which a kernel cannot take", goField.Name, goField.Type))
	}
	return field
}

// source returns the macros that go before a program. Each has a struct's fields, and assertions about them. Go and CUDA
// can disagree only through a wrong tag, or where CUDA aligns a type more strictly, and then the program does not compile.
func (s Structs) source() string {
	types := map[string]reflect.Type{}
	for name, value := range s {
		goStruct := reflect.TypeOf(value)
		if goStruct.Kind() == reflect.Pointer {
			goStruct = goStruct.Elem()
		}
		collectStructs(types, name, goStruct)
	}
	var macros strings.Builder
	for _, name := range slices.Sorted(maps.Keys(types)) {
		// A struct has a size only once it is complete, as it is in the body of a method.
		fmt.Fprintf(&macros, "#define FIELDS_OF_%[1]s static void assert_size() { static_assert(sizeof(%[1]s) == %[2]d); }", name, types[name].Size())
		var members []string
		for _, field := range cudaFields(types[name], 0) {
			assertion := fmt.Sprintf(`static_assert(sizeof(%[1]s) == %[2]d && %[3]d %% alignof(%[1]s) == 0, "%[4]s::%[5]s")`,
				field.typeName, field.element.Size(), field.offset, name, field.name)
			members = append(members, assertion, field.typeName+" "+field.name+field.lengths)
		}
		fmt.Fprintf(&macros, " %s\n", strings.Join(members, "; "))
	}
	return macros.String()
}

func collectStructs(types map[string]reflect.Type, name string, goStruct reflect.Type) {
	types[name] = goStruct
	for _, field := range cudaFields(goStruct, 0) {
		if field.element.Kind() == reflect.Struct && basicTypes[field.element.String()] == "" {
			collectStructs(types, field.typeName, field.element)
		}
	}
}
