package moe

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

const noExpert = -1 // the position of a slot that has no row

var badExpert = fault.Define(func(token int, choice uint32) error {
	return fmt.Errorf("topk_idx[%d] holds %d, but each entry must be -1 or one of the layer's experts", token, int32(choice))
})

// packing gives each top-k slot a row. An expert's rows are together, in the order of their slots, and start at a
// multiple of the alignment.
type packing struct {
	*Inputs
	experts, alignment int
	capacity           int
	zeroesGaps         bool // between an expert's rows and the next multiple; not with sources

	rows       Rows        // of the tokens: one for each slot, or with sources for each token. FP8 ones may be cast
	positions  tensor.View // each slot's row, or a negative number
	ends       tensor.View // each expert's end row
	sources    tensor.View // optional: each row's token
	slots      tensor.View // optional, in place of sources: each row's slot. It needs a call of number
	counters   tensor.View // optional: words that a GPU sets to zero, for the GEMMs
	spanCounts tensor.View
	isNumbered bool
}

// mostSlots bounds the number of top-k slots that have an expert.
func (in *Inputs) mostSlots() int { return cmp.Or(in.Slots, in.TopKIdx.Count()) }

// packedCapacity is the most packed rows that so many slots can need.
func packedCapacity(slots, experts, alignment int) int {
	return (slots + min(slots, experts)*(alignment-1)) / alignment * alignment
}

// layOut leaves the rows to its caller.
func (p *packing) layOut(w *workspace, in *Inputs, experts, alignment int) {
	p.Inputs, p.experts, p.alignment, p.capacity = in, experts, alignment, packedCapacity(in.mostSlots(), experts, alignment)
	p.positions = w.take("the positions", tensor.Int32, in.TopKIdx.Size(-2), in.TopKIdx.Size(-1))
	p.ends = w.take("the experts' ends", tensor.Int32, experts)
	p.spanCounts = w.take("the spans' counts", tensor.Int32, p.spans(), experts)
	p.sources, p.slots, p.counters, p.isNumbered = tensor.View{}, tensor.View{}, tensor.View{}, false
}

// pack takes the tokens, or anything else that has a row for each. With sources it only casts them, if there are rows for
// that. An expert id out of range is an error: on a GPU, that of a later call.
func (p *packing) pack(s *steps, tokens, rows *Rows) {
	switch {
	case s.err != nil:
	case tokens.Values.Device == tensor.CPU:
		s.err = p.packOnCPU(tokens, rows)
	default:
		s.err = p.packOnGPU(s.Options, tokens, rows)
	}
}

// number only gives the slots their rows.
func (p *packing) number(s *steps) { p.pack(s, &p.Tokens, &Rows{}) }

func (p *packing) choicesOnCPU() []int64 {
	if p.TopKIdx.DType == tensor.Int64 && !p.AllExperts {
		return tensor.Elements[int64](&p.TopKIdx)
	}
	choices := make([]int64, p.TopKIdx.Count())
	for slot := range choices {
		choices[slot] = int64(slot % p.experts)
		if !p.AllExperts {
			choices[slot] = int64(tensor.Elements[int32](&p.TopKIdx)[slot])
		}
	}
	return choices
}

func (p *packing) packOnCPU(tokens, rows *Rows) error {
	choices, topK := p.choicesOnCPU(), p.TopKIdx.Size(-1)
	positions, ends, counts := tensor.Elements[int32](&p.positions), tensor.Elements[int32](&p.ends), make([]int, p.experts)
	used := 0
	for slot, choice := range choices {
		if choice < -1 || choice >= int64(p.experts) {
			return badExpert.Err(slot/topK, uint32(max(min(choice, math.MaxInt32), math.MinInt32)))
		}
		if choice >= 0 {
			counts[choice]++
			used++
		}
	}
	if used > cmp.Or(p.Slots, used) {
		return fmt.Errorf("%d slots have an expert, but at most %d were to", used, p.Slots)
	}
	for expert, start := 0, 0; expert < p.experts; expert++ {
		ends[expert] = int32(start)
		end := start + counts[expert]
		for start = tensor.Align(end, p.alignment); p.zeroesGaps && end < start; end++ {
			clear(rowOf[byte](&rows.Values, end))
		}
	}
	for slot, choice := range choices {
		positions[slot] = noExpert
		if choice >= 0 {
			positions[slot] = ends[choice]
			ends[choice]++
		}
	}
	cpu.Parallel(len(choices), func(slot int) {
		row := int(positions[slot])
		if row >= 0 && p.slots.Present() {
			tensor.Elements[int32](&p.slots)[row] = int32(slot)
		}
		if row >= 0 && rows.Values.Present() {
			rows.copyRow(row, tokens, slot/topK)
		}
	})
	return nil
}

// sum adds up each token's BF16 rows, in FP32 and in the order of its slots, with their weights if those are present.
// The rows hold anything afterwards, and so do the sums of tokens that have not arrived.
func (p *packing) sum(s *steps, rows, weights, addend, sums *tensor.View) {
	tokens, topK, width := p.positions.Size(-2), p.positions.Size(-1), rows.Size(-1)
	if tokens == 0 || s.err != nil {
		return
	}
	if rows.Device != tensor.CPU {
		s.err = packingProgram.launch("sum_rows", rows.Device, grid{units: strips(tokens, width)}, s.Options, unsafe.Pointer(&sumParams{
			choices: p.choicesParams(p.experts), rows: paramsOf(&Rows{Values: *rows}), addend: paramsOf(&Rows{Values: *addend}),
			sums: paramsOf(&Rows{Values: *sums}), positions: p.positions.Address(), weights: weights.Address(),
			width: int32(width), discards: isWorthDiscarding(rows),
		}))
		return
	}
	cpu.Parallel(tokens, func(token int) {
		factors, total := slices.Repeat([]float32{1}, topK), make([]float32, width)
		if weights.Present() {
			factors = rowOf[float32](weights, token)
		}
		for slot, row := range rowOf[int32](&p.positions, token) {
			if row >= 0 {
				cpu.AddRow(total, rowOf[uint16](rows, int(row)), factors[slot])
			}
		}
		if addend.Present() {
			cpu.AddRow(total, rowOf[uint16](addend, token), 1)
		}
		cpu.RoundRow(total, rowOf[uint16](sums, token))
	})
}

// isWorthDiscarding says that rows are whole cache lines, and few enough to be in L2 still.
func isWorthDiscarding(rows *tensor.View) bool {
	const lineBytes, cachedBytes = 128, 32 << 20
	return (int(rows.Address())|2*rows.Stride(-2)|2*rows.Size(-1))%lineBytes == 0 && 2*rows.Count() <= cachedBytes
}
