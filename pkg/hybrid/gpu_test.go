package hybrid

import (
	"testing"

	"moego/pkg/jit/jittest"
)

func TestKernelsCompileCleanly(t *testing.T) {
	for _, program := range programs {
		t.Run(program.File, func(t *testing.T) { jittest.CompilesCleanly(t, program) })
	}
}
