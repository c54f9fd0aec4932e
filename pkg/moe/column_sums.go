package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// partialSums is the number of sums that take an expert's rows in turn: see kernels/moe/column_sums.cuh.
const partialSums = 8

// sumColumns adds up each expert's packed BF16 rows, in FP32 and in a fixed order. The sums are dense, BF16 or FP32, with
// a row for each expert or one for all. Absent ones are passed over.
func (p *packing) sumColumns(s *steps, rows *Rows, sums *tensor.View) {
	if !sums.Present() || s.err != nil {
		return
	}
	count, width := sums.Size(-2), sums.Size(-1)
	if sums.Device == tensor.CPU {
		cpu.Parallel(count, func(index int) { p.sumColumnsOnCPU(rows, sums, index) })
		return
	}
	units := count * tensor.CeilDiv(width, warpChannels/partialSums)
	s.err = formsProgram.launch("sum_columns", sums.Device, grid{units: units}, s.Options, unsafe.Pointer(&columnSumParams{
		rows: paramsOf(rows), ends: endsParamsOf(&p.ends, p.capacity), sums: sums.Address(), count: int32(count), width: int32(width),
		alignment: int32(p.alignment), isFloat: sums.DType == tensor.Float32,
	}))
}

func (p *packing) sumColumnsOnCPU(rows *Rows, sums *tensor.View, index int) {
	var partials [partialSums][]float32
	for i := range partials {
		partials[i] = make([]float32, sums.Size(-1))
	}
	ends, expertsPerSum := tensor.Elements[int32](&p.ends), p.experts/sums.Size(-2)
	for expert := index * expertsPerSum; expert < (index+1)*expertsPerSum; expert++ {
		start := 0
		if expert > 0 {
			start = tensor.Align(int(ends[expert-1]), p.alignment)
		}
		for row := start; row < int(ends[expert]); row++ {
			cpu.AddRow(partials[(row-start)%partialSums], rowOf[uint16](&rows.Values, row), 1)
		}
	}
	for distance := partialSums / 2; distance > 0; distance /= 2 {
		for i := range distance {
			for channel, value := range partials[i+distance] {
				partials[i][channel] += value
			}
		}
	}
	if sums.DType == tensor.Float32 {
		copy(rowOf[float32](sums, index), partials[0])
		return
	}
	cpu.RoundRow(partials[0], rowOf[uint16](sums, index))
}
