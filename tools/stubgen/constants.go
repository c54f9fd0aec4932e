package main

import (
	"fmt"
	"go/ast"
	"go/constant"
	"go/token"
	"go/types"
	"strings"

	"golang.org/x/tools/go/packages"

	"moego/pkg/frame"
)

// marker is a line in the comment of a const declaration. What follows it is a prefix for the Python names.
const marker = "//python:export"

func constantsModule(loaded []*packages.Package) (string, error) {
	text := header + `"""The Go constants that are marked ` + "`" + marker + "`" + `. Importing them does not start Go."""` +
		"\n\nfrom typing import Final\n"
	taken := map[string]bool{}
	for _, p := range loaded {
		for _, declaration := range declarationsOf[*ast.GenDecl](p) {
			prefix, marked := exportPrefix(declaration)
			if !marked {
				continue
			}
			text += "\n# " + strings.TrimPrefix(p.PkgPath, "moego/") + "\n"
			for _, c := range constantsOf(p, declaration) {
				name := prefix + strings.ToUpper(frame.SnakeCase(c.Name()))
				switch {
				case taken[name]:
					return "", fmt.Errorf("%s.%s is the second constant named %s: put a prefix after %s", p.Name, c.Name(), name, marker)
				case c.Val().Kind() != constant.Int && c.Val().Kind() != constant.String:
					return "", fmt.Errorf("%s.%s is %v, but must be an integer or a string", p.Name, c.Name(), c.Val())
				}
				taken[name] = true
				text += fmt.Sprintf("%s: Final = %s\n", name, c.Val().ExactString())
			}
		}
	}
	return text, nil
}

func declarationsOf[D ast.Decl](p *packages.Package) (found []D) {
	for _, file := range p.Syntax {
		for _, declaration := range file.Decls {
			if d, ok := declaration.(D); ok {
				found = append(found, d)
			}
		}
	}
	return found
}

func exportPrefix(declaration *ast.GenDecl) (prefix string, marked bool) {
	if declaration.Tok != token.CONST || declaration.Doc == nil {
		return "", false
	}
	for _, comment := range declaration.Doc.List {
		if rest, ok := strings.CutPrefix(comment.Text, marker); ok {
			return strings.TrimSpace(rest), true
		}
	}
	return "", false
}

func constantsOf(p *packages.Package, declaration *ast.GenDecl) (found []*types.Const) {
	for _, spec := range declaration.Specs {
		for _, name := range spec.(*ast.ValueSpec).Names {
			if name.Name != "_" {
				found = append(found, p.TypesInfo.Defs[name].(*types.Const))
			}
		}
	}
	return found
}
