package tensor

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// VectorBytes is the widest access that a kernel makes, and the alignment that TMA asks for.
const VectorBytes = 16

// Check applies a series of rules and keeps the first that is broken. Passing a rule allocates nothing.
type Check struct {
	Err    error
	device Device
	owner  string
}

// CheckOn starts a check of tensors that must share the device of owner.
func CheckOn(device Device, owner string) Check {
	check := Check{device: device, owner: owner}
	if device == Unsupported {
		check.Failf("%s is on %v", owner, device)
	}
	return check
}

// Failf records a broken rule, unless an earlier one stands.
func (c *Check) Failf(format string, values ...any) {
	if c.Err == nil {
		c.Err = fmt.Errorf(format, values...)
	}
}

// Range requires low <= value <= high.
func (c *Check) Range(name string, value, low, high int) {
	if value < low || value > high {
		c.Failf("%s is %d, but must be from %d to %d", name, value, low, high)
	}
}

// Multiple requires value to be a multiple of unit.
func (c *Check) Multiple(name string, value, unit int) {
	if value%unit != 0 {
		c.Failf("%s is %d, but must be a multiple of %d", name, value, unit)
	}
}

// Kind requires the check's device, an element type and a number of dimensions.
func (c *Check) Kind(v *View, dtype DType, dims int) {
	switch {
	case v.Device != c.device:
		c.Failf("%s is on %v, but must be on %v like %s", v.Name, v.Device, c.device, c.owner)
	case v.DType != dtype:
		c.Failf("%s has dtype %v, but must have dtype %v", v.Name, v.DType, dtype)
	case v.Dims != dims:
		c.Failf("%s has shape %s, but must be %d-dimensional", v.Name, List(v.Shape[:v.Dims]), dims)
	case v.Data == nil && v.Count() > 0:
		c.Failf("%s has shape %s but no storage", v.Name, List(v.Shape[:v.Dims]))
	}
}

// Shape requires the check's device, an element type and exactly this shape.
func (c *Check) Shape(v *View, dtype DType, shape ...int) {
	c.Kind(v, dtype, v.Dims)
	if !slices.Equal(v.Shape[:v.Dims], shape) {
		c.Failf("%s has shape %s, but must have shape %s", v.Name, List(v.Shape[:v.Dims]), List(shape))
	}
}

// Dense is Shape for a tensor that must also be contiguous.
func (c *Check) Dense(v *View, dtype DType, shape ...int) {
	c.Shape(v, dtype, shape...)
	if v.Count() == 0 {
		return
	}
	stride := 1
	for i := v.Dims - 1; i >= 0; i-- {
		if v.Shape[i] > 1 && v.Strides[i] != stride {
			c.Failf("%s has strides %s, but must be contiguous", v.Name, List(v.Strides[:v.Dims]))
		}
		stride *= v.Shape[i]
	}
}

// Strides requires these strides, in the dimensions where they matter.
func (c *Check) Strides(v *View, strides ...int) {
	for i := 0; i < len(strides) && v.Count() > 0; i++ {
		if v.Shape[i] > 1 && v.Strides[i] != strides[i] {
			c.Failf("%s has strides %s, but must have strides %s", v.Name, List(v.Strides[:v.Dims]), List(strides))
		}
	}
}

// Like requires the type, the shape and the strides of a description.
func (c *Check) Like(v, description *View) {
	c.Shape(v, description.DType, description.Shape[:description.Dims]...)
	c.Strides(v, description.Strides[:description.Dims]...)
}

// AlignedRows requires contiguous rows that each start on a 16-byte boundary.
func (c *Check) AlignedRows(v *View) {
	switch {
	case v.HasAlignedRows():
	case v.Address()%VectorBytes != 0:
		c.Failf("%s starts at address %#x, but must start at a multiple of %d bytes", v.Name, v.Address(), VectorBytes)
	default:
		c.Failf("%s has strides %s, but all except the last must be multiples of %d bytes, and the last must be 1",
			v.Name, List(v.Strides[:v.Dims]), VectorBytes)
	}
}

// NoOverlap requires that no two elements of an output share memory, as those of an expanded tensor do.
func (c *Check) NoOverlap(v *View) {
	for i := -v.Dims; i < 0; i++ {
		reach := 0 // the furthest offset that the dimensions inside this one add up to
		for j := -v.Dims; j < 0; j++ {
			if v.Stride(j) < v.Stride(i) || v.Stride(j) == v.Stride(i) && j > i {
				reach += (v.Size(j) - 1) * v.Stride(j)
			}
		}
		if v.Size(i) > 1 && v.Stride(i) <= reach && v.Count() > 0 {
			c.Failf("%s has shape %s and strides %s, but its elements must not overlap",
				v.Name, List(v.Shape[:v.Dims]), List(v.Strides[:v.Dims]))
		}
	}
}

// List prints integers as Python prints a list.
func List(values []int) string {
	words := make([]string, len(values))
	for i, value := range values {
		words[i] = strconv.Itoa(value)
	}
	return "[" + strings.Join(words, ", ") + "]"
}
