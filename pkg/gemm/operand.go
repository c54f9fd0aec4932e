package gemm

import (
	"cmp"

	"moego/pkg/nvfp4"
	"moego/pkg/tensor"
)

// Operand is FP8 or FP4 values and their scales, or BF16 values alone. Both may have any strides.
//
// FP4 values are int8, two to an element along whichever of the last two dimensions has a stride of 1. Scales are FP32,
// or int32 with four exponents in each.
type Operand struct {
	Values, Scales tensor.View

	// Shuffled says that within each 128 rows, row 32i + j has its scales at row 4j + i.
	Shuffled bool

	// RepeatsExponents is a promise about an FP8 B with an exponent for each 32 values: the four of a word are the same.
	RepeatsExponents bool

	nvfp4 *nvfp4.Layout
}

// NVFP4Operand takes the two permuted views that a dispatch delivers. Its problem's recipe has no say in it.
func NVFP4Operand(codes, scales *tensor.View) (Operand, error) {
	l := nvfp4.Layout{Matrices: codes.Size(-1), Rows: codes.Size(-3), Channels: 2 * codes.Size(-2), Exponents: scales.DType == tensor.Int32}
	c := tensor.CheckOn(codes.Device, codes.Name)
	c.Kind(codes, tensor.Uint8, 3)
	c.Multiple("the number of channels of "+codes.Name, l.Channels, nvfp4.GroupChannels)
	l.Check(&c, codes, scales)
	o := Operand{Values: *codes, Scales: *scales, Shuffled: true, nvfp4: &l}
	o.Values.DType, o.Scales.DType, o.Scales.Dims = tensor.Int8, tensor.Int32, 3
	copy(o.Values.Shape[:], []int{l.Matrices, l.Rows, l.Channels / 2})
	copy(o.Values.Strides[:], []int{l.Rows * l.Channels / 2, l.Channels / 2, 1})
	copy(o.Scales.Shape[:], []int{l.Matrices, l.Rows, l.Groups()})
	copy(o.Scales.Strides[:], []int{l.RowTiles() * l.Groups() * nvfp4.TileRows, 1, nvfp4.TileRows})
	return o, c.Err
}

func (o *Operand) packed() bool { return o.Scales.DType == tensor.Int32 }

func (o *Operand) fp4() bool { return o.Scales.Present() && o.Values.DType == tensor.Int8 }

// pairsRows says that an element holds FP4 values of two rows, and not two of one row.
func (o *Operand) pairsRows() bool {
	v := &o.Values
	return o.fp4() && v.Dims >= 2 && v.Strides[v.Dims-1] != 1 && v.Strides[v.Dims-2] == 1
}

func (o *Operand) rows() int {
	if o.pairsRows() {
		return 2 * o.Values.Size(-2)
	}
	return o.Values.Size(-2)
}

func (o *Operand) kSize() int {
	if o.fp4() && !o.pairsRows() {
		return 2 * o.Values.Size(-1)
	}
	return o.Values.Size(-1)
}

// scaleRow is where a row has its scales, unless they are NVFP4's.
func (o *Operand) scaleRow(row int) int {
	if o.Shuffled {
		return row&^127 | row%32*4 | row%128/32
	}
	return row
}

// shuffledStride is the distance in words between the scales of one 128 rows and the next, or 0 if they are in order.
func (o *Operand) shuffledStride() int {
	switch {
	case o.nvfp4 != nil:
		return nvfp4.TileRows * o.nvfp4.Groups()
	case o.Shuffled:
		return nvfp4.TileRows * o.Scales.Stride(-2)
	}
	return 0
}

// ScaleKind is the twin of that in kernels/portable_gemm.
type ScaleKind int8

// The kinds.
const (
	FloatScales ScaleKind = iota
	ExponentScales
	E4M3Scales
)

// Encoding is what the portable kernel must know of an operand.
type Encoding struct {
	Bits    int8  // of a value
	ScaleK  int16 // the values along K that share a scale
	Scales  ScaleKind
	Uniform bool // all the rows of a tile of B have the same scales
}

// extent is that of one of an operand's scales.
func (p *Problem) extent(o *Operand) (rows, scaleK int) {
	r := p.recipe()
	switch {
	case o.nvfp4 != nil:
		return 1, nvfp4.BlockChannels
	case o == &p.A:
		return r[0], r[1]
	}
	return r[2], r[3]
}

func (p *Problem) encoding(o *Operand) Encoding {
	if !p.fp8() {
		return Encoding{Bits: 16, ScaleK: scaleBlock}
	}
	rows, scaleK := p.extent(o)
	e := Encoding{Bits: 8, ScaleK: int16(scaleK), Uniform: o == &p.B && rows%scaleBlock == 0}
	if o.fp4() {
		e.Bits = 4
	}
	if o.packed() {
		e.Scales = ExponentScales
	}
	if o.nvfp4 != nil && !o.nvfp4.Exponents {
		e.Scales = E4M3Scales
	}
	return e
}

// hasWordPerBlock says that A is FP8 with a scale for each block, and that B has a word of exponents for each.
func (p *Problem) hasWordPerBlock() bool {
	return p.fp8() && !p.A.fp4() && p.B.packed() && p.recipe() == MXRecipe && p.k()%scaleBlock == 0
}

func (p *Problem) hasMXFP4Weights() bool { return p.B.fp4() && p.hasWordPerBlock() }

// suitsHopperKernel is false for the problems that need the portable kernel on every GPU.
func (p *Problem) suitsHopperKernel() bool {
	if !p.isNarrow() {
		return true
	}
	// The FP4 main loop looks at the exponents of a whole subtile, so all of its rows must exist.
	takesB := p.B.RepeatsExponents
	if p.B.fp4() {
		takesB = p.n()%subtileRows == 0 && p.D.DType != tensor.Float32
	}
	return takesB && p.hasWordPerBlock() && !p.DeviceAlpha.Present()
}

// isNarrow says that the problem has FP4 values, or other scales than FP8's usual ones.
func (p *Problem) isNarrow() bool {
	r := p.recipe()
	return p.fp8() && (p.A.fp4() || p.B.fp4() || p.B.Shuffled || p.DeviceAlpha.Present() || r != BlockRecipe && r != RowRecipe)
}

func (p *Problem) checkOperands(c *tensor.Check, aDims, bDims int) {
	for i, o := range [...]*Operand{&p.A, &p.B} {
		dtype, dims := tensor.BFloat16, [...]int{aDims, bDims}[i]
		if !p.fp8() {
			c.Kind(&o.Values, dtype, dims)
			continue
		}
		dtype = o.Values.DType
		if dtype != tensor.E4M3 && dtype != tensor.Int8 {
			c.Failf("%s has dtype %v, but must have dtype float8_e4m3fn, or int8 for FP4", o.Values.Name, dtype)
		}
		c.Kind(&o.Values, dtype, dims)
		if r := p.recipe(); o.nvfp4 == nil && (r[2*i+1] != scaleBlock && r[2*i+1] != 32 || r[2*i] > maxSize || o.packed() && r[2*i] != 1) {
			c.Failf("recipe asks for scales of %dx%d in a and %dx%d in b, but each must cover 32 or 128 values of a row, and "+
				"int32 scales a single row", r[0], r[1], r[2], r[3])
		}
		if o.Shuffled && o.nvfp4 == nil {
			c.Multiple("with shuffled scales, the number of rows of "+o.Values.Name, o.rows(), nvfp4.TileRows)
		}
		if o.pairsRows() {
			c.Multiple("K, since "+o.Values.Name+" is FP4,", o.kSize(), 2)
		}
	}
	p.checkNarrowForm(c)
	if g := &p.DeviceAlpha; g.Present() {
		c.Dense(g, tensor.Float32, g.Shape[:g.Dims]...)
		if g.Count() != 1 && g.Count() != p.groups() {
			c.Failf("%s has %d elements, but must have 1, or one for each of the %d groups", g.Name, g.Count(), p.groups())
		}
	}
}

// checkNarrowForm refuses FP4 and other recipes in the forms that have no use for them.
func (p *Problem) checkNarrowForm(c *tensor.Check) {
	if !p.isNarrow() || p.Form != Offsets && !p.Form.groupsAlongK() && (!p.Gating.On || p.hasMXFP4Weights()) {
		return
	}
	r, also := p.recipe(), ""
	if p.Form == KGrouped || p.Form == KGroupedPsum {
		also = ", or (1, 1, 32)"
		if r == (Recipe{1, 32, 1, 32}) && !p.A.fp4() && !p.B.fp4() {
			return
		}
	}
	c.Failf("%s is %v, %s is %v and recipe is %dx%d by %dx%d, but this GEMM takes only FP8 with (1, 1, 128) or (1, 128, 128)%s",
		p.A.Values.Name, p.A.Values.DType, p.B.Values.Name, p.B.Values.DType, r[0], r[1], r[2], r[3], also)
}

// alphaStride is the distance between the groups' entries in DeviceAlpha.
func (p *Problem) alphaStride() int { return min(cmp.Or(p.DeviceAlpha.Count(), 1)-1, 1) }
