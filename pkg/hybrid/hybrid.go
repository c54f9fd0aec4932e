// Package hybrid has the local steps that HybridEPBuffer puts around a dispatch and a combine: converting routing maps
// to top-k slots and back, and fitting the rows that arrive into a fixed number.
package hybrid

import (
	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// Step is one launch.
type Step interface {
	// Plan checks the inputs, and describes the outputs.
	Plan() ([]*tensor.View, error)
	// Run fills in the outputs, once they have memory.
	Run(stream cuda.Stream) error
}

const scaleBlock = 128

// outputs collects the descriptions of a step's.
type outputs struct {
	device tensor.Device
	views  []*tensor.View
}

func (o *outputs) add(v *tensor.View, name string, dtype tensor.DType, shape ...int) {
	*v = tensor.Describe(name, o.device, dtype, shape...)
	o.views = append(o.views, v)
}

// rowOf is a row of a contiguous CPU matrix, as some number of elements. It is empty for an absent matrix.
func rowOf[T any](v *tensor.View, row, width int) []T {
	if !v.Present() {
		return nil
	}
	return tensor.Elements[T](v)[row*width:][:width]
}

func checkHidden(c *tensor.Check, hidden *tensor.View, dtype tensor.DType, rows int) {
	c.Kind(hidden, dtype, 2)
	c.Dense(hidden, dtype, rows, hidden.Size(-1))
	c.Range("the last size of hidden", hidden.Size(-1), 1, ep.MaxHidden)
	c.Multiple("the last size of hidden", hidden.Size(-1), tensor.VectorBytes/dtype.Bytes())
	c.AlignedRows(hidden)
}

// CheckTokens checks what a dispatch is to send: BF16 rows, or FP8 ones with their scales.
func CheckTokens(device tensor.Device, hidden, scales *tensor.View) error {
	c, dtype, tokens := tensor.CheckOn(device, "the buffer"), tensor.BFloat16, hidden.Size(-2)
	isFP8 := hidden.DType == tensor.Uint8 || hidden.DType == tensor.E4M3
	if isFP8 {
		dtype = hidden.DType
	}
	checkHidden(&c, hidden, dtype, tokens)
	c.Range("the number of tokens in hidden", tokens, 0, ep.MaxCapacity)
	if isFP8 != scales.Present() {
		c.Failf("hidden has dtype %v, but scaling_factor must be given with uint8 and float8_e4m3fn, and only with those", dtype)
	} else if isFP8 {
		c.Shape(scales, tensor.Float32, tokens, tensor.CeilDiv(hidden.Size(-1), scaleBlock))
	}
	return c.Err
}

// CheckResults checks what a combine is to send back, after a dispatch that has delivered so many rows.
func CheckResults(device tensor.Device, hidden, probs *tensor.View, rows int) error {
	c := tensor.CheckOn(device, "the buffer")
	checkHidden(&c, hidden, tensor.BFloat16, rows)
	if probs.Present() {
		c.Dense(probs, tensor.Float32, rows)
	}
	return c.Err
}
