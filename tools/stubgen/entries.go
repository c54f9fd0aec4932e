package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/go/types/typeutil"
)

const entriesPreamble = `"""The types of the entries in pkg/api. Only type checkers read this file."""

from typing import TypeAlias

import torch

# A tensor for Python to allocate: its name, shape, strides and tensor.DType.
TensorDescription: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...], int]

class Entries:`

// stub is an entry's signature in Python.
type stub struct {
	parameters []string
	result     string
}

func entryStubs(api *packages.Package) (string, error) {
	functions := declarationsOf[*ast.FuncDecl](api)
	slices.SortFunc(functions, func(a, b *ast.FuncDecl) int { return strings.Compare(a.Name.Name, b.Name.Name) })
	methods := ""
	for _, function := range functions {
		if function.Recv != nil || !function.Name.IsExported() {
			continue
		}
		s, err := stubOf(api, function, nil)
		if err != nil {
			return "", fmt.Errorf("%s: %w", function.Name.Name, err)
		}
		methods += s.method(function.Name.Name, function.Doc.Text())
	}
	return header + entriesPreamble + methods, nil
}

// stubOf follows a function's last statement to frame.Serve, through any helpers in the package. typeArguments are
// those of a generic helper.
func stubOf(api *packages.Package, function *ast.FuncDecl, typeArguments *types.TypeList) (stub, error) {
	errNoServe := errors.New("an entry must end by returning what frame.Serve returns")
	call := returnedCall(function)
	if call == nil {
		return stub{}, errNoServe
	}
	callee := typeutil.StaticCallee(api.TypesInfo, call)
	if callee == nil {
		return stub{}, errNoServe
	}
	instance := api.TypesInfo.Instances[calleeName(call.Fun)].TypeArgs
	if callee.FullName() == "moego/pkg/frame.Serve" {
		return typedStub(substituted(instance.At(0), typeArguments), substituted(instance.At(1), typeArguments))
	}
	for _, helper := range declarationsOf[*ast.FuncDecl](api) {
		if api.TypesInfo.Defs[helper.Name] == callee && helper != function {
			return stubOf(api, helper, instance)
		}
	}
	return stub{}, errNoServe
}

// returnedCall is f(...) if the function ends with `return f(...)`, and otherwise nil.
func returnedCall(function *ast.FuncDecl) *ast.CallExpr {
	statements := function.Body.List
	if len(statements) == 0 {
		return nil
	}
	last, ok := statements[len(statements)-1].(*ast.ReturnStmt)
	if !ok || len(last.Results) != 1 {
		return nil
	}
	call, _ := last.Results[0].(*ast.CallExpr)
	return call
}

// calleeName is the f of f, p.f, f[A] or p.f[A, R].
func calleeName(callee ast.Expr) *ast.Ident {
	switch e := callee.(type) {
	case *ast.SelectorExpr:
		return e.Sel
	case *ast.IndexExpr:
		return calleeName(e.X)
	case *ast.IndexListExpr:
		return calleeName(e.X)
	}
	name, _ := callee.(*ast.Ident)
	return name
}

func substituted(t types.Type, typeArguments *types.TypeList) types.Type {
	if parameter, ok := t.(*types.TypeParam); ok {
		return typeArguments.At(parameter.Index())
	}
	return t
}

func (s stub) method(name, doc string) string {
	text := fmt.Sprintf("\n    def %s(\n        self,\n", name)
	for _, parameter := range s.parameters {
		text += "        " + parameter + ",\n"
	}
	doc = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n\n", "\n\n        ", "\n", "\n        ").Replace(strings.TrimSpace(doc))
	return text + fmt.Sprintf("    ) -> %s:\n        \"\"\"%s\"\"\"\n", s.result, doc)
}
