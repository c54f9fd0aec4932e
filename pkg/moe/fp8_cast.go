package moe

import (
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The least magnitude that a scale is made for. That of weights is DeepGEMM's. Gradients are often far smaller.
const (
	leastWeightsAmax = 1e-4
	leastRowsAmax    = 1e-30
)

// castParams has the fields of CastParams in kernels/moe/fp8_cast.cu.
type castParams struct {
	in            rowsParams       `cuda:"Rows"`
	rows, columns rowsParams       `cuda:"Rows"` // of all the matrices
	ends          expertEndsParams `cuda:"ExpertEnds"`
	sources       uint64           `cuda:"const int*"`
	matrixPitch   int              // of `in`, in bytes
	height, width int32
	leastAmax     float32
}

var castProgram = &program{Program: jit.Program{
	File: "moe/fp8_cast.cu", Portable: true,
	Constants: map[string]any{"THREADS": threads, "RUN_STRIPS": runStrips},
	Structs:   jit.Structs{"CastParams": castParams{}},
}}

// fp8Cast casts BF16 to FP8, in tiles of 128 x 128. Weights get a scale for each tile. Packed rows get one for each 128
// values along what is written, and zeros in their gaps.
type fp8Cast struct {
	in            tensor.View // with aligned rows
	rows, columns Rows        // each optional: the matrices one under another, as they are and transposed
	height        int         // of a matrix

	ends    tensor.View // for packed rows, whose experts start at multiples of 128
	sources tensor.View // optional: the row of `in` that each packed row stands for
}

func (c *fp8Cast) leastAmax() float32 {
	if c.ends.Present() {
		return leastRowsAmax
	}
	return leastWeightsAmax
}

func (c *fp8Cast) run(o *Options) error {
	width := c.in.Size(-1)
	tiles := c.in.Size(-3) * (c.height / scaleBlock) * (width / scaleBlock)
	if tiles == 0 || !c.rows.fp8() && !c.columns.fp8() {
		return nil
	}
	if c.in.Device == tensor.CPU {
		cpu.Parallel(tiles, c.castTile)
		return nil
	}
	name := "cast_weights"
	if c.ends.Present() {
		name = "cast_packed_rows"
	}
	return castProgram.launch(name, c.in.Device, grid{firstBlocks: tiles}, o, unsafe.Pointer(&castParams{
		in: paramsOf(&Rows{Values: c.in}), rows: paramsOf(&c.rows), columns: paramsOf(&c.columns), ends: endsParamsOf(&c.ends, c.height),
		sources: c.sources.Address(), matrixPitch: 2 * c.in.Stride(-3), height: int32(c.height), width: int32(width), leastAmax: c.leastAmax(),
	}))
}

func (c *fp8Cast) castTile(index int) {
	width := c.in.Size(-1)
	firstColumn, rowOfAll := index*scaleBlock%width, index*scaleBlock/width*scaleBlock
	matrix, firstRow, endRow := rowOfAll/c.height, rowOfAll%c.height, c.height
	if c.ends.Present() {
		if firstRow >= rowsInUse(&c.ends, c.height) {
			return
		}
		endRow = int(tensor.Elements[int32](&c.ends)[expertOf(&c.ends, firstRow)])
	}
	var tile cpu.Square
	for i := range min(scaleBlock, endRow-firstRow) {
		source := firstRow + i
		if c.sources.Present() {
			source = int(tensor.Elements[int32](&c.sources)[source])
		}
		tile[i] = *(*[scaleBlock]uint16)(c.in.At(matrix, source, firstColumn))
	}
	c.store(&tile, false, &c.rows, rowOfAll, firstColumn)
	c.store(&tile, true, &c.columns, matrix*width+firstColumn, firstRow)
}

func (c *fp8Cast) store(tile *cpu.Square, transposes bool, out *Rows, row, column int) {
	if !out.fp8() {
		return
	}
	hasOneScale := !c.ends.Present()
	scales := cpu.QuantiseSquare(tile, transposes, hasOneScale, c.leastAmax(), out.Values.At(0, row, column), out.Values.Stride(-2))
	if hasOneScale {
		*out.scale(row/scaleBlock, column/scaleBlock) = math.Float32bits(scales[0])
		return
	}
	for i, scale := range scales {
		*out.scale(row+i, column/scaleBlock) = math.Float32bits(scale)
	}
}

// takeFP8Weights is room for castWeights to fill.
func (w *workspace) takeFP8Weights(of *tensor.View) Weights {
	count, rows, columns := of.Size(-3), of.Size(-2), of.Size(-1)
	return Weights{
		Values: w.take("the weights in FP8", tensor.E4M3, count, rows, columns),
		Scales: w.take("the weights' scales", tensor.Float32, count, rows/scaleBlock, columns/scaleBlock),
	}
}

// castWeights takes BF16 ones whose rows or whose columns are aligned.
func (s *steps) castWeights(in tensor.View, out *Weights) {
	stacked := func(v *tensor.View) tensor.View {
		return v.Matrix(v.Data, v.Size(-3)*v.Size(-2), v.Size(-1), v.Size(-1))
	}
	all := Rows{stacked(&out.Values), stacked(&out.Scales)}
	cast := fp8Cast{in: in, rows: all, height: in.Size(-2)}
	if !in.HasAlignedRows() {
		cast = fp8Cast{in: in.Transposed(), columns: all, height: in.Size(-1)}
	}
	s.do(cast.run)
}

// takeMultiplied returns the experts that a forward pass multiplies by: those given, or room for castExperts to fill.
func (w *workspace) takeMultiplied(e, cast *Experts) *Experts {
	if !e.CastsToFP8 {
		return e
	}
	*cast = *e
	cast.GateUp, cast.Down = w.takeFP8Weights(&e.GateUp.Values), w.takeFP8Weights(&e.Down.Values)
	return cast
}

func (s *steps) castExperts(e, cast *Experts) {
	if e.CastsToFP8 {
		s.castWeights(e.GateUp.Values, &cast.GateUp)
		s.castWeights(e.Down.Values, &cast.Down)
	}
}

func (e *Experts) checkCastsToFP8(c *tensor.Check) {
	down := &e.Down.Values
	if e.Down.fp8() || e.isInterleaved() {
		c.Failf("%s has dtype %v, but with fp8_training must have dtype bfloat16", down.Name, down.DType)
	}
	if e.hidden()%scaleBlock != 0 || e.intermediate()%scaleBlock != 0 {
		c.Failf("%s has a hidden size of %d and an intermediate size of %d, but with fp8_training they must be multiples of %d",
			down.Name, e.hidden(), e.intermediate(), scaleBlock)
	}
	for _, v := range [...]*tensor.View{&e.GateUp.Values, down} {
		if c.Err != nil {
			return
		}
		if transposed := v.Transposed(); !transposed.HasAlignedRows() {
			c.AlignedRows(v)
		}
	}
}
