package gemm

import (
	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func (p *Problem) computeOnCPU(spans []span) {
	var tiles []span
	for _, s := range spans {
		for rows := s.rows; rows > 0; rows -= s.rows {
			s.rows = min(rows, cpu.TileRows)
			tiles = append(tiles, s)
			s.firstRow, s.firstScaleRow = s.firstRow+s.rows, s.firstScaleRow+s.rows
		}
	}
	bRows := p.recipe()[2]
	cpu.Parallel(len(tiles)*tensor.CeilDiv(p.n(), cpu.TileColumns), func(index int) {
		tile, column := tiles[index%len(tiles)], index/len(tiles)*cpu.TileColumns
		a, b := p.A.from(tile, tile.firstRow, tile.firstScaleRow), p.B.from(tile, column, column/max(1, bRows))
		if bRows > 1 {
			b.ScaleRowStride = 0 // a tile lies under one block of scales
		}
		d := cpu.Output{
			Data: p.D.At(tile.group, tile.firstRow, column), RowStride: p.D.Stride(-2),
			FP32: p.D.DType == tensor.Float32, Accumulates: p.accumulates(),
		}
		cpu.GemmTile(a, b, d, tile.rows, min(cpu.TileColumns, p.n()-column), tile.depth)
	})
}

func (o *Operand) from(s span, row, scaleRow int) cpu.Operand {
	operand := cpu.Operand{Values: o.Values.At(s.group, row, s.firstK), RowStride: o.Values.Stride(-2), Packed: o.packed()}
	if word := s.firstScaleBlock; o.Scales.Present() {
		if o.packed() {
			word /= 4
		}
		operand.Scales = o.Scales.At(s.group, scaleRow, word)
		operand.ScaleRowStride, operand.ScaleWordStride = o.Scales.Stride(-2), o.Scales.Stride(-1)
	}
	return operand
}
