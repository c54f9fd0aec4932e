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

// The fields of the structs in kernels/moe/square.cuh and fp8_cast.cu.
type (
	castsParams struct {
		rows, columns rowsParams `cuda:"Rows"` // each optional
		leastAmax     float32
	}

	castParams struct {
		in                  rowsParams       `cuda:"Rows"`
		out                 castsParams      `cuda:"Casts"`
		ends                expertEndsParams `cuda:"ExpertEnds"`
		slots               uint64           `cuda:"const int*"`
		matrixPitch         int              // of `in`, in bytes
		height, width, topk int32
	}
)

var castProgram = &program{Program: jit.Program{
	File: "moe/fp8_cast.cu", Portable: true,
	Constants: map[string]any{"THREADS": threads, "RUN_STRIPS": runStrips},
	Structs:   jit.Structs{"CastParams": castParams{}, "SwigluCastParams": swigluCastParams{}},
}}

// fp8Cast casts BF16 to FP8, in squares of 128 x 128. Weights get a scale for each. Packed rows get one for each 128
// values along what is written, and zeros in their gaps.
type fp8Cast struct {
	in            tensor.View // with aligned rows
	rows, columns Rows        // each optional: the matrices one under another, as they are and transposed
	height        int         // of a matrix

	ends  tensor.View // for packed rows, whose experts start at multiples of 128
	slots tensor.View // optional: each packed row's slot, and then `in` has a row for each token
	topK  int
}

func (c *fp8Cast) leastAmax() float32 {
	if c.ends.Present() {
		return leastRowsAmax
	}
	return leastWeightsAmax
}

func (c *fp8Cast) run(o *Options) error {
	width := c.in.Size(-1)
	squares := c.in.Size(-3) * (c.height / scaleBlock) * (width / scaleBlock)
	if squares == 0 || !c.rows.fp8() && !c.columns.fp8() {
		return nil
	}
	if c.in.Device == tensor.CPU {
		cpu.Parallel(squares, c.castSquare)
		return nil
	}
	name := "cast_weights"
	if c.ends.Present() {
		name = "cast_packed_rows"
	}
	return castProgram.launch(name, c.in.Device, grid{firstBlocks: squares}, o, unsafe.Pointer(&castParams{
		in: paramsOf(&Rows{Values: c.in}), out: castsParams{paramsOf(&c.rows), paramsOf(&c.columns), c.leastAmax()},
		ends: endsParamsOf(&c.ends, c.height), slots: c.slots.Address(), matrixPitch: 2 * c.in.Stride(-3),
		height: int32(c.height), width: int32(width), topk: int32(c.topK),
	}))
}

func (c *fp8Cast) castSquare(index int) {
	width := c.in.Size(-1)
	firstColumn, rowOfAll := index*scaleBlock%width, index*scaleBlock/width*scaleBlock
	matrix, firstRow, endRow := rowOfAll/c.height, rowOfAll%c.height, c.height
	if c.ends.Present() {
		if firstRow >= rowsInUse(&c.ends, c.height) {
			return
		}
		endRow = int(tensor.Elements[int32](&c.ends)[expertOf(&c.ends, firstRow)])
	}
	var square cpu.Square
	for i := range min(scaleBlock, endRow-firstRow) {
		source := firstRow + i
		if c.slots.Present() {
			source = int(tensor.Elements[int32](&c.slots)[source]) / c.topK
		}
		square[i] = *(*[scaleBlock]uint16)(c.in.At(matrix, source, firstColumn))
	}
	c.store(&square, false, &c.rows, rowOfAll, firstColumn)
	c.store(&square, true, &c.columns, matrix*width+firstColumn, firstRow)
}

func (c *fp8Cast) store(square *cpu.Square, transposes bool, out *Rows, row, column int) {
	if !out.fp8() {
		return
	}
	hasOneScale := !c.ends.Present()
	scales := cpu.QuantiseSquare(square, transposes, hasOneScale, c.leastAmax(), out.Values.At(0, row, column), out.Values.Stride(-2))
	if hasOneScale {
		*out.scale(row/scaleBlock, column/scaleBlock) = math.Float32bits(scales[0])
		return
	}
	for i, scale := range scales {
		*out.scale(row+i, column/scaleBlock) = math.Float32bits(scale)
	}
}
