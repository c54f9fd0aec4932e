package moe

import (
	"moego/kernels/cpu"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/moe/forms.cu and its headers.
type (
	vectorsParams struct {
		values                      uint64 `cuda:"const u8*"` // optional
		expertStride, channelStride int    // in elements
		isFloat, isAligned          bool
	}

	expertEndsParams struct {
		ends              uint64 `cuda:"const int*"`
		experts, capacity int32
	}

	slotsParams struct {
		positions       uint64 `cuda:"const int*"`
		weights         uint64 `cuda:"const float*"` // or null for ones, which have no gradients
		weightGradients uint64 `cuda:"float*"`
		count           int
	}

	formActivationParams struct {
		gateUp, activations rowsParams       `cuda:"Rows"`
		bias                vectorsParams    `cuda:"Vectors"`
		ends                expertEndsParams `cuda:"ExpertEnds"`
		slots               slotsParams      `cuda:"Slots"`    // in the backward pass
		kept                keptParams       `cuda:"KeptRows"` // likewise
		width               int32
		form                cpu.ActivationForm
	}

	outputParams struct {
		kept               keptParams       `cuda:"KeptRows"` // what is read in place of the results; a forward pass needs no positions
		results, gradients rowsParams       `cuda:"Rows"`
		bias, normWeight   vectorsParams    `cuda:"Vectors"`
		ends               expertEndsParams `cuda:"ExpertEnds"`
		slots              slotsParams      `cuda:"Slots"` // in the backward pass, like the gradients
		width              int32
		norm               cpu.NormForm
	}

	columnSumParams struct {
		rows             rowsParams       `cuda:"Rows"`
		ends             expertEndsParams `cuda:"ExpertEnds"`
		sums             uint64           `cuda:"u8*"` // [count][width]
		count            int32            // one for each expert, or one for all
		width, alignment int32
		isFloat          bool
	}
)

var formsProgram = &program{Program: jit.Program{
	File: "moe/forms.cu", Portable: true,
	Constants: map[string]any{"THREADS": threads, "RUN_STRIPS": runStrips, "PARTIAL_SUMS": partialSums},
	Structs:   jit.Structs{"ActivationParams": formActivationParams{}, "OutputParams": outputParams{}, "ColumnSumParams": columnSumParams{}},
}}

func vectorsParamsOf(v *tensor.View) vectorsParams {
	return vectorsParams{
		values: v.Address(), expertStride: v.Stride(-2), channelStride: v.Stride(-1), isFloat: v.DType == tensor.Float32,
		isAligned: v.HasAlignedRows(),
	}
}

func endsParamsOf(ends *tensor.View, capacity int) expertEndsParams {
	return expertEndsParams{ends: ends.Address(), experts: int32(ends.Count()), capacity: int32(capacity)}
}

func slotsParamsOf(positions, weights, weightGradients *tensor.View) slotsParams {
	return slotsParams{
		positions: positions.Address(), weights: weights.Address(), weightGradients: weightGradients.Address(), count: positions.Count(),
	}
}

// checkEnds takes the number of rows that there is room for.
func checkEnds(c *tensor.Check, ends *tensor.View, capacity int) {
	c.Range("the number of rows", capacity, 0, MaxSlots)
	c.Range("the number of experts", ends.Count(), 1, MaxExperts)
	c.Dense(ends, tensor.Int32, ends.Count())
}

func checkSlots(c *tensor.Check, positions, weights, weightGradients *tensor.View, needsWeights bool) {
	tokens, topK := positions.Size(-2), positions.Size(-1)
	c.Dense(positions, tensor.Int32, tokens, topK)
	if needsWeights || weights.Present() {
		c.Dense(weights, tensor.Float32, tokens, topK)
		c.Dense(weightGradients, tensor.Float32, tokens, topK)
	}
}

// forEachSlot calls work on the CPU for each slot that has a row. That returns the gradient of the slot's weight.
func forEachSlot(positions, weights, weightGradients *tensor.View, work func(slot, row int, weight float32) float32) {
	rows, factors, totals := tensor.Elements[int32](positions), tensor.Elements[float32](weights), tensor.Elements[float32](weightGradients)
	cpu.Parallel(len(rows), func(slot int) {
		weight, total := float32(1), float32(0)
		if weights.Present() {
			weight = factors[slot]
		}
		if rows[slot] >= 0 {
			total = work(slot, int(rows[slot]), weight)
		}
		if weights.Present() {
			totals[slot] = total
		}
	})
}
