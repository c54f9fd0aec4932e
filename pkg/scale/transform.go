package scale

import (
	"fmt"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// Step is what brings scales into the layout that an architecture requires. python/deep_gemm knows the values.
type Step int

// The steps.
//
//python:export SCALES_
const (
	Keep        Step = iota // they are in it already
	MakeMNMajor             // FP32, with the strides of MNMajorStrides
	Pack                    // by a Packing
)

// blackwell is the first architecture whose tensor cores read UE8M0 scales.
const blackwell = 100

// Block is the extent of one scale: rows, and values along K.
type Block struct{ Rows, ScaleK int }

// StepFor is the rule. Before Blackwell, the two recipes that Hopper has in FP32 stay so. All others are packed.
func StepFor(arch int, dtype tensor.DType, block Block, disableCast bool) (Step, error) {
	staysFP32 := dtype == tensor.Float32 && (arch < blackwell || disableCast)
	var rule string
	switch {
	case staysFP32 && block == Block{1, 128}:
		return MakeMNMajor, nil
	case staysFP32 && block == Block{128, 128}:
		return Keep, nil
	case dtype != tensor.Float32 && dtype != tensor.Int32:
		rule = "must have dtype float32 or int32"
	case !packable(block.ScaleK):
		rule = "a scale must cover 32 or 128 values along K"
	case dtype == tensor.Int32 && block.Rows == 1:
		return Keep, nil
	case dtype == tensor.Int32:
		rule = "a packed scale must cover one row"
	case disableCast:
		rule = "those exist only as UE8M0, and disable_ue8m0_cast is True"
	default:
		return Pack, nil
	}
	return Keep, fmt.Errorf("%s: sf has dtype %v with a recipe of %dx%d blocks, but %s", unknown, dtype, block.Rows, block.ScaleK, rule)
}

// unknown is DeepGEMM's wording, which callers match.
const unknown = "Unknown SF transformation"

// Transform asks for the scales of an [MN, K] operand, or of a stack of them, in the layout that their device requires.
type Transform struct {
	Scales      tensor.View
	MN, K       int
	Block       Block
	Stacked     bool
	Groups      int // if Stacked
	DisableCast bool
}

// Step checks the scales, and says what is to be done with them. The CPU counts as Hopper.
func (t *Transform) Step() (Step, error) {
	sf := &t.Scales
	c := tensor.CheckOn(sf.Device, sf.Name)
	c.Range("mn", t.MN, 0, maxSize)
	c.Range("k", t.K, 0, maxSize)
	c.Range("the recipe's number of rows to a scale", t.Block.Rows, 1, maxSize)
	if c.Err != nil {
		return Keep, c.Err
	}
	arch := jit.Hopper
	if sf.Device != tensor.CPU {
		device, err := cuda.Get(int(sf.Device))
		if err != nil {
			return Keep, err
		}
		arch = device.Arch
	}
	step, err := StepFor(arch, sf.DType, t.Block, t.DisableCast)
	if err != nil {
		return Keep, err
	}
	t.checkLayout(&c, step)
	return step, c.Err
}

func (t *Transform) checkLayout(c *tensor.Check, step Step) {
	sf := &t.Scales
	rows, columns := tensor.CeilDiv(t.MN, t.Block.Rows), tensor.CeilDiv(t.K, t.Block.ScaleK)
	if sf.DType == tensor.Int32 {
		columns = words(columns)
	}
	shape := []int{t.Groups, rows, columns}
	if !t.Stacked {
		shape = shape[1:]
	}
	if t.Stacked != (sf.Dims == 3) {
		c.Failf("%s has shape %s, but must have shape %s: it is 3-dimensional exactly when num_groups is given",
			sf.Name, tensor.List(sf.Shape[:sf.Dims]), tensor.List(shape))
	}
	c.Shape(sf, sf.DType, shape...)
	switch {
	case c.Err != nil || step != Keep:
	case sf.DType == tensor.Int32:
		checkMNMajor(c, sf)
	case !hasStrides(sf, []int{rows * columns, columns, 1}[3-sf.Dims:]) && !hasStrides(sf, []int{rows * columns, 1, rows}[3-sf.Dims:]):
		c.Failf("%s has strides %s, but must be dense, and row- or column-major", sf.Name, tensor.List(sf.Strides[:sf.Dims]))
	}
}
