package gemm

import (
	"cmp"
	"math"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// Swiglu is gate * sigmoid(Alpha * gate) * (up + Beta), after the gate has been held below Limit, and up
// between -Limit and Limit.
type Swiglu struct {
	Limit       float32 // may be infinite
	Alpha, Beta float32 // an Alpha of 0 stands for 1
	LimitsSilu  bool    // the limit is that of silu(gate), and not of the gate
}

// IsPlain says that it has nothing but a limit.
func (s Swiglu) IsPlain() bool { return s == Swiglu{Limit: s.Limit} }

// Check names a limit that is not positive.
func (s Swiglu) Check(c *tensor.Check) {
	if !(s.Limit > 0) {
		c.Failf("clamp is %v, but must be positive", s.Limit)
	}
}

// Form is what kernels take.
func (s Swiglu) Form() cpu.SwigluForm {
	alpha := cmp.Or(s.Alpha, 1)
	form := cpu.SwigluForm{GateLimit: s.Limit, UpLimit: s.Limit, Alpha: alpha, DecayRate: -alpha * math.Log2E, MinusBeta: 0 - s.Beta}
	if s.LimitsSilu {
		form.GateLimit = float32(inverseSilu(float64(s.Limit)))
	}
	return form
}

// inverseSilu takes a positive value. SiLU rises wherever it is positive, so a limit on it is one on the gate.
func inverseSilu(value float64) float64 {
	// Each step shrinks the error to less than 0.4 of what it was.
	gate := value
	for range 20 {
		gate = value * (1 + math.Exp(-gate))
	}
	return gate
}
