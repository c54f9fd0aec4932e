package gemm

import (
	"fmt"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

func countOutOfRange(group, count int) error {
	return fmt.Errorf("masked_m[%d] is %d, but must be from 0 to the number of rows of each group of a[0]", group, count)
}

// runOnCPU takes its problem by value, because its tasks would otherwise force every caller's onto the heap.
func runOnCPU(p Problem) error {
	type rowTile struct{ group, first, rows int }
	var tiles []rowTile
	for group := range p.groups() {
		rows := p.m()
		if p.Form == Masked {
			if rows = int(tensor.Elements[int32](&p.Counts)[group]); rows < 0 || rows > p.m() {
				return fmt.Errorf("%w, %d", countOutOfRange(group, rows), p.m())
			}
		}
		for first := 0; first < rows; first += cpu.TileRows {
			tiles = append(tiles, rowTile{group, first, min(cpu.TileRows, rows-first)})
		}
	}
	cpu.Parallel(len(tiles)*tensor.CeilDiv(p.n(), cpu.TileColumns), func(index int) {
		tile, column := tiles[index%len(tiles)], index/len(tiles)*cpu.TileColumns
		var a, b cpu.Operand
		if p.k() > 0 {
			a, b = p.A.from(tile.group, tile.first, tile.first), p.B.from(tile.group, column, column/scaleBlock)
		}
		cpu.GemmTile(a, b, p.D.At(tile.group, tile.first, column), p.D.Stride(-2),
			tile.rows, min(cpu.TileColumns, p.n()-column), p.k())
	})
	return nil
}

func (o *Operand) from(group, row, scaleRow int) cpu.Operand {
	return cpu.Operand{
		Values: o.Values.At(group, row, 0), RowStride: o.Values.Stride(-2),
		Scales: o.Scales.At(group, scaleRow, 0), ScaleRowStride: o.Scales.Stride(-2), ScaleBlockStride: o.Scales.Stride(-1),
	}
}
