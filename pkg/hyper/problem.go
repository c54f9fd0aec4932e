// Package hyper checks, plans and runs the GEMM that comes before a hyper-connection's norm.
package hyper

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

const (
	maxSize   = 1 << 30 // of M and K, so that a kernel's indices fit 32 bits with a tile to spare
	maxSplits = 1 << 16
	splitUnit = 64 // splits share K in whole units, as DeepGEMM's do
)

// Problem is D = A * B^T in TF32, and Squares = the sum of A * A along each row.
type Problem struct {
	A, B, D, Squares tensor.View
	// IsSplit gives both outputs a first dimension of Splits, each with the sums over its share of K.
	IsSplit bool
	Splits  int
}

// Options affect speed and order, never the result.
type Options struct {
	Stream      cuda.Stream
	SMs         int   // the number to plan for; 0 for all
	Dependent   bool  // overlap the set-up with the previous kernel
	CompileOnly bool  // check the problem and prepare its kernel, but compute nothing
	Tile        *Tile // overrides the planner
}

func (p *Problem) m() int { return p.A.Size(-2) }
func (p *Problem) n() int { return p.B.Size(-2) }
func (p *Problem) k() int { return p.A.Size(-1) }

func (p *Problem) splits() int {
	if p.IsSplit {
		return p.Splits
	}
	return 1
}

// shares gives the units of K that every split has, and the number of splits at the front that have one more.
func (p *Problem) shares() (units, longer int) {
	all := tensor.CeilDiv(p.k(), splitUnit)
	return all / p.splits(), all % p.splits()
}

func (p *Problem) check() error {
	c := tensor.CheckOn(p.A.Device, p.A.Name)
	c.Kind(&p.A, tensor.BFloat16, 2)
	c.Shape(&p.B, tensor.Float32, p.n(), p.k())
	c.Range("M, the number of rows of a,", p.m(), 0, maxSize)
	c.Range("N, the number of rows of b,", p.n(), 1, cpu.PrenormMaxColumns)
	c.Range("K, the last size of a,", p.k(), 0, maxSize)
	c.Multiple("K, the last size of a,", p.k(), tensor.VectorBytes/tensor.BFloat16.Bytes())
	c.Range("num_splits", p.splits(), 1, maxSplits)
	shape := []int{p.splits(), p.m(), p.n()}
	if !p.IsSplit {
		shape = shape[1:]
	}
	c.Shape(&p.D, tensor.Float32, shape...)
	c.Shape(&p.Squares, tensor.Float32, shape[:len(shape)-1]...)
	if c.Err != nil || p.m() == 0 {
		return c.Err
	}

	c.AlignedRows(&p.A)
	c.AlignedRows(&p.B)
	if p.n() > 1 && p.D.Stride(-1) != 1 {
		c.Failf("d has strides %s, but the last must be 1", tensor.List(p.D.Strides[:p.D.Dims]))
	}
	c.NoOverlap(&p.D)
	c.NoOverlap(&p.Squares)
	for _, pair := range [...][2]*tensor.View{{&p.A, &p.D}, {&p.B, &p.D}, {&p.A, &p.Squares}, {&p.B, &p.Squares}, {&p.Squares, &p.D}} {
		if v, output := pair[0], pair[1]; v.MayOverlap(output) {
			c.Failf("%s at address %#x overlaps %s at %#x, but must lie apart from it", v.Name, v.Address(), output.Name, output.Address())
		}
	}
	return c.Err
}

// TryRun is Run if that is only a launch. Where Run would compile or compute, it does nothing.
func (p *Problem) TryRun(options *Options) (done bool, err error) {
	if err := p.check(); err != nil || p.m() == 0 {
		return true, err
	}
	if p.A.Device == tensor.CPU {
		return false, nil
	}
	return p.runOnGPU(options, false)
}

// Run computes the problem. On a GPU it only queues the work, after compiling a kernel if need be.
func (p *Problem) Run(options *Options) error {
	err := p.check()
	switch {
	case err != nil || p.m() == 0:
	case p.A.Device != tensor.CPU:
		_, err = p.runOnGPU(options, true)
	case !options.CompileOnly:
		p.runOnCPU()
	}
	return err
}

func (p *Problem) runOnCPU() {
	rowTiles := tensor.CeilDiv(p.m(), cpu.PrenormTileRows)
	units, longer := p.shares()
	start := func(split int) int { return min(p.k(), (split*units+min(split, longer))*splitUnit) }
	cpu.Parallel(p.splits()*rowTiles, func(index int) {
		split, row := index/rowTiles, index%rowTiles*cpu.PrenormTileRows
		var a, b unsafe.Pointer
		kSize := start(split+1) - start(split)
		if kSize > 0 {
			a, b = p.A.At(0, row, start(split)), p.B.At(0, 0, start(split))
		}
		cpu.PrenormTile{
			A: a, B: b, D: p.D.At(split, row, 0), Squares: p.Squares.At(0, split, row),
			ARowStride: p.A.Stride(-2), BRowStride: p.B.Stride(-2), DRowStride: p.D.Stride(-2), SquaresStride: p.Squares.Stride(-1),
			Rows: min(cpu.PrenormTileRows, p.m()-row), Columns: p.n(), KSize: kSize,
		}.Run()
	})
}
