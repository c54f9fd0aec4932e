package moe

import (
	"testing"

	"moego/pkg/jit/jittest"
)

func TestKernelsCompileCleanly(t *testing.T) {
	jittest.CompilesCleanly(t, packingProgram.Program)
	jittest.CompilesCleanly(t, activationProgram.Program)
	jittest.CompilesCleanly(t, formsProgram.Program)
	jittest.CompilesCleanly(t, wideningProgram.Program)
	jittest.CompilesCleanly(t, castProgram.Program)
	for _, variant := range []fewTokensVariant{
		{}, {fp8: true}, {fp8: true, fp8Tokens: true}, {ownActivation: true}, {ownActivation: true, downBias: true},
		{fp8: true, ownActivation: true}, {fp8: true, ownActivation: true, downBias: true},
	} {
		jittest.CompilesCleanly(t, variant.program())
	}
}
