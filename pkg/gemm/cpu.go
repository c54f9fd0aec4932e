package gemm

import (
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func (p *Problem) computeOnCPU(spans []span) {
	var tiles []span
	for _, s := range spans {
		if s.bad {
			continue
		}
		for rows := s.rows; rows > 0; rows -= s.rows {
			s.rows = min(rows, cpu.TileRows)
			tiles = append(tiles, s)
			s.firstRow, s.firstScaleRow = s.firstRow+s.rows, s.firstScaleRow+s.rows
		}
	}
	cpu.Parallel(len(tiles)*tensor.CeilDiv(p.n(), cpu.TileColumns), func(index int) {
		tile, column := tiles[index%len(tiles)], index/len(tiles)*cpu.TileColumns
		switch columns := min(cpu.TileColumns, p.n()-column); {
		case !p.Gating.On:
			p.multiplyTile(tile, p.onCPU(&p.B, tile, column, column), columns, cpu.Output{
				Data: p.D.At(tile.group, tile.firstRow, column), RowStride: p.D.Stride(-2),
				FP32: p.D.DType == tensor.Float32, Accumulates: p.accumulates(),
			})
		case tile.kSize > 0:
			p.computeGatedTile(tile, column, columns)
		}
	})
	// Last, since the NaN may cover the zeros of a gap.
	for _, s := range spans {
		if s.bad {
			p.fillWithNaN(s)
		}
	}
}

// fillWithNaN is the twin of nan_fill.cuh.
func (p *Problem) fillWithNaN(s span) {
	const nanWord = math.MaxUint32 // NaN as E4M3, as BF16 and as FP32
	for row := s.firstRow; row < s.firstRow+s.rows; row++ {
		words := unsafe.Slice((*uint32)(p.D.At(s.group, row, 0)), p.n()*p.D.DType.Bytes()/4)
		for i := range words {
			words[i] = nanWord
		}
		for i := 0; p.Gating.Scales.Present() && i < p.Gating.Scales.Size(-1); i++ {
			*(*uint32)(p.Gating.Scales.At(s.group, row, i)) = nanWord
		}
	}
}

// multiplyTile takes as many rows of B as the tile has columns.
func (p *Problem) multiplyTile(tile span, b cpu.Operand, columns int, d cpu.Output) {
	d.Gain = p.Alpha.factor()
	if p.DeviceAlpha.Present() {
		d.Gain = tensor.Elements[float32](&p.DeviceAlpha)[tile.group*p.alphaStride()]
	}
	cpu.GemmTile(p.onCPU(&p.A, tile, tile.firstRow, tile.firstScaleRow), b, d, tile.rows, columns, tile.kSize)
}

func (p *Problem) onCPU(o *Operand, s span, row, scaleRow int) cpu.Operand {
	e := p.encoding(o)
	operand := cpu.Operand{Values: o.Values.At(s.group, row, s.firstK), RowStride: o.Values.Stride(-2), FP4: o.fp4(), ScaleK: int(e.ScaleK)}
	if word := s.firstScaleBlock; o.Scales.Present() {
		if o.packed() {
			word /= 4
		}
		operand.Scales, operand.Packed, operand.E4M3Scales = o.Scales.At(s.group, 0, word), o.packed(), e.Scales == E4M3Scales
		operand.ScaleRowStride, operand.ScaleWordStride = o.Scales.Stride(-2), o.Scales.Stride(-1)
		operand.ScaleRows, _ = p.extent(o)
		operand.FirstScaleRow, operand.ShuffledStride = scaleRow, o.shuffledStride()
	}
	return operand
}
