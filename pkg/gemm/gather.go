package gemm

import (
	"math"

	"moego/pkg/tensor"
)

// CanGather says whether a device's gated Psum GEMMs take Sources: for each row of D, the row of A that it comes from.
// The caller must keep those within A, wherever a group has a row.
func CanGather(device tensor.Device) bool { return isHopper(device) }

func (p *Problem) checkSources(c *tensor.Check) {
	if p.Form != Psum || !p.Gating.On || p.A.packed() || !CanGather(p.D.Device) {
		c.Failf("%s is given, but only a gated prefix-sum GEMM on Hopper gathers its rows, and not with int32 scales", p.Sources.Name)
	}
	c.Dense(&p.Sources, tensor.Int32, p.m())
	c.Range("with sources, the number of bytes that the scales of a span", p.A.Scales.SpanBytes(), 0, 4*math.MaxUint32)
}
