// Package gemm checks, plans and runs FP8 GEMMs, on Hopper and on the CPU.
package gemm

import (
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

const (
	scaleBlock = 128     // the values along K, and the rows of B, that share a scale
	maxSize    = 1 << 30 // of M, N and K, so that coordinates fit TMA's 32 bits with a tile to spare
)

// Form says how rows are grouped.
type Form int

// The forms.
const (
	Dense  Form = iota // a [M,K], b [N,K], d [M,N]
	Masked             // a [G,M,K], b [G,N,K], d [G,M,N], and a count of rows for each group
)

// Recipe is the extent of one scale: rows of A, values along K for A, rows of B, values along K for B.
type Recipe [4]int

// BlockRecipe has a scale for each 1x128 block of A and each 128x128 block of B.
var BlockRecipe = Recipe{1, scaleBlock, scaleBlock, scaleBlock}

// Operand is FP8 values and their FP32 scales, which may have any strides.
type Operand struct{ Values, Scales tensor.View }

// Problem is D = A * B^T.
type Problem struct {
	Form      Form
	Recipe    Recipe
	A, B      Operand
	D         tensor.View
	Counts    tensor.View // read on its own device only
	ExpectedM int         // a hint of the counts
}

// Options affect speed and order, never the result.
type Options struct {
	Stream    cuda.Stream
	Limits    Limits
	Dependent bool  // overlap the set-up with the previous kernel
	Tile      *Tile // overrides the planner
}

func (p *Problem) groups() int { return p.B.Values.Size(-3) }
func (p *Problem) m() int      { return p.A.Values.Size(-2) }
func (p *Problem) n() int      { return p.B.Values.Size(-2) }
func (p *Problem) k() int      { return p.B.Values.Size(-1) }

// check applies the same rules on every device, so that what runs on the CPU also runs on a GPU.
func (p *Problem) check() error {
	a, b := &p.A.Values, &p.B.Values
	c := tensor.CheckOn(a.Device, a.Name)
	if p.Recipe != BlockRecipe {
		c.Failf("recipe asks for scales of %dx%d in a and %dx%d in b, but must be (1, 128, 128)",
			p.Recipe[0], p.Recipe[1], p.Recipe[2], p.Recipe[3])
	}
	dims := 2
	if p.Form == Masked {
		dims = 3
	}
	c.Kind(a, tensor.E4M3, dims)
	c.Kind(b, tensor.E4M3, dims)
	if c.Err != nil {
		return c.Err
	}
	groups, m, n, k := p.groups(), p.m(), p.n(), p.k()
	matrices := func(v *tensor.View, dtype tensor.DType, rows, columns int) {
		shape := [3]int{groups, rows, columns}
		c.Shape(v, dtype, shape[3-dims:]...)
	}
	if !slices.Equal(a.Shape[:dims-2], b.Shape[:dims-2]) || a.Size(-1) != k {
		c.Failf("%s has shape %s and %s has shape %s, but they must agree in all but their rows",
			a.Name, tensor.List(a.Shape[:dims]), b.Name, tensor.List(b.Shape[:dims]))
	}
	matrices(&p.D, tensor.BFloat16, m, n)
	c.NoOverlap(&p.D)
	if p.Form == Masked {
		c.Dense(&p.Counts, tensor.Int32, groups)
		c.Range("expected_m", p.ExpectedM, 1, maxSize)
		c.Range("K, the last size of b[0],", k, 1, maxSize)
	}
	if c.Err != nil || p.D.Count() == 0 {
		return c.Err
	}
	c.Range("M, the number of rows of a[0],", m, 0, maxSize)
	c.Range("N, the number of rows of b[0],", n, 0, maxSize)
	c.Range("K, the last size of b[0],", k, 0, maxSize)
	c.Multiple("N, the number of rows of b[0],", n, 8)
	c.AlignedRows(&p.D)
	if k > 0 {
		c.AlignedRows(a)
		c.AlignedRows(b)
		matrices(&p.A.Scales, tensor.Float32, m, tensor.CeilDiv(k, scaleBlock))
		matrices(&p.B.Scales, tensor.Float32, tensor.CeilDiv(n, scaleBlock), tensor.CeilDiv(k, scaleBlock))
	}
	return c.Err
}

// Run computes the problem. On a GPU it only queues the work, after compiling a kernel if need be.
func Run(p *Problem, options *Options) error {
	_, err := run(p, options, true)
	return err
}

// TryRun is Run if that is only a launch. Where Run would compile or compute it does nothing, and returns false.
func TryRun(p *Problem, options *Options) (done bool, err error) { return run(p, options, false) }

func run(p *Problem, options *Options, mayTakeLong bool) (done bool, err error) {
	if err := p.check(); err != nil || p.D.Count() == 0 {
		return true, err
	}
	if p.D.Device != tensor.CPU {
		return runOnGPU(p, options, mayTakeLong)
	}
	if !mayTakeLong {
		return false, nil
	}
	return true, runOnCPU(*p)
}
