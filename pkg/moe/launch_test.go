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
	jittest.CompilesCleanly(t, fewTokensProgram(true, true))
	jittest.CompilesCleanly(t, fewTokensProgram(true, false))
	jittest.CompilesCleanly(t, fewTokensProgram(false, false))
}
