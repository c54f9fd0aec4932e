package gpu

import (
	"fmt"
	"testing"

	"moego/pkg/jit/jittest"
)

func TestKernelsCompileCleanly(t *testing.T) {
	variants := []variant{
		slotsVariant(false, false, false), slotsVariant(false, true, false), slotsVariant(false, false, true),
		slotsVariant(true, false, false), slotsVariant(true, false, true), routedRings, packedRings, headerJobs,
	}
	for _, v := range variants {
		t.Run(fmt.Sprintf("%+v", v), func(t *testing.T) {
			t.Parallel()
			jittest.CompilesCleanly(t, v.program())
		})
	}
}
