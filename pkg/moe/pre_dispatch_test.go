package moe

import (
	"testing"

	"moego/pkg/jit/jittest"
)

func TestPreDispatchCompilesCleanly(t *testing.T) {
	jittest.CompilesCleanly(t, preDispatchProgram.Program)
}
