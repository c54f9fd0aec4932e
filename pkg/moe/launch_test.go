package moe

import (
	"testing"

	"moego/pkg/jit/jittest"
)

func TestKernelsCompileCleanly(t *testing.T) { jittest.CompilesCleanly(t, program) }
