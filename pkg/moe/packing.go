package moe

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

const noExpert = -1 // the position of a slot that has no row

var badExpert = fault.Define(func(token int, choice uint32) error {
	return fmt.Errorf("topk_idx[%d] holds %d, but each entry must be -1 or one of the layer's experts", token, int32(choice))
})

// Packing gives each top-k slot a row. An expert's rows are together, in the order of their slots, and start at a
// multiple of Alignment.
type Packing struct {
	Tokens     Rows
	TopKIdx    tensor.View
	Experts    int
	Alignment  int
	Slots      int         // at most so many have an expert; 0 if any may
	ZeroesGaps bool        // between an expert's rows and the next multiple
	Arrived    tensor.View // optional: one word, past which tokens have no expert, and a GPU does not look at them

	Rows      Rows        // as many as Capacity says; FP8 ones may come from BF16 tokens
	Positions tensor.View // each slot's row, or a negative number
	Ends      tensor.View // each expert's end row
	Scratch   tensor.View // a word for each slot and each expert
}

// Capacity checks the inputs, and returns the most rows that they can need.
func (p *Packing) Capacity() (int, error) {
	x := &p.Tokens.Values
	c := tensor.CheckOn(x.Device, x.Name)
	c.Kind(x, x.DType, 2)
	p.Tokens.check(&c, x.Size(-2), x.Size(-1))
	c.Kind(&p.TopKIdx, tensor.Int64, 2)
	c.Dense(&p.TopKIdx, tensor.Int64, x.Size(-2), p.TopKIdx.Size(-1))
	c.Range("top-k, the last size of topk_idx,", p.TopKIdx.Size(-1), 1, MaxTopK)
	c.Range("the number of experts", p.Experts, 1, MaxExperts)
	c.Range("the alignment", p.Alignment, 1, 1<<10)
	slots := p.TopKIdx.Count()
	c.Range("the number of entries of topk_idx", slots, 0, MaxSlots-p.Experts*p.Alignment)
	c.Range("the slots that have an expert", p.Slots, 0, slots)
	if c.Err != nil {
		return 0, c.Err
	}
	slots = cmp.Or(p.Slots, slots)
	return (slots + min(slots, p.Experts)*(p.Alignment-1)) / p.Alignment * p.Alignment, nil
}

// Run packs the tokens. An expert id out of range is an error: on a GPU, that of a later call.
func (p *Packing) Run(options Options) error {
	capacity, err := p.Capacity()
	if err != nil {
		return err
	}
	x, topK := &p.Tokens.Values, p.TopKIdx.Size(-1)
	c := tensor.CheckOn(x.Device, x.Name)
	p.Rows.check(&c, capacity, x.Size(-1))
	if p.Tokens.fp8() && !p.Rows.fp8() {
		c.Failf("%s is FP8, but must be BF16 like the experts", x.Name)
	}
	c.Dense(&p.Positions, tensor.Int32, x.Size(-2), topK)
	c.Dense(&p.Ends, tensor.Int32, p.Experts)
	checkArrived(&c, &p.Arrived)
	c.Dense(&p.Scratch, tensor.Int32, p.TopKIdx.Count()+p.Experts)
	if c.Err != nil {
		return c.Err
	}
	if x.Device == tensor.CPU {
		return p.runOnCPU()
	}
	return p.runOnGPU(options)
}

func checkArrived(c *tensor.Check, arrived *tensor.View) {
	if arrived.Present() {
		c.Shape(arrived, tensor.Int32, 1)
	}
}

func (p *Packing) runOnGPU(options Options) error {
	x := &p.Tokens.Values
	device, err := cuda.Get(int(x.Device))
	if err != nil {
		return err
	}
	faults, err := fault.RecordOf(device)
	if err != nil {
		return err
	}
	params := packParams{
		tokens: paramsOf(&p.Tokens), rows: paramsOf(&p.Rows), topkIdx: p.TopKIdx.Address(),
		places: p.Scratch.Address() + uint64(4*p.Experts), counts: p.Scratch.Address(),
		positions: p.Positions.Address(), ends: p.Ends.Address(), badExpert: faults.Address(badExpert),
		arrived: p.Arrived.Address(), count: int32(x.Size(-2)), topk: int32(p.TopKIdx.Size(-1)),
		experts: int32(p.Experts), width: int32(x.Size(-1)), alignment: int32(p.Alignment),
		capacity: int32(p.Rows.Values.Size(-2)), zeroesGaps: p.ZeroesGaps,
	}
	if err := countSlots.launch(x.Device, p.Experts, 0, options, unsafe.Pointer(&params)); err != nil {
		return err
	}
	return packRows.launch(x.Device, strips(x.Size(-2), x.Size(-1)), 4*p.Experts, options, unsafe.Pointer(&params))
}

func (p *Packing) runOnCPU() error {
	choices, topK := tensor.Elements[int64](&p.TopKIdx), p.TopKIdx.Size(-1)
	positions, ends, counts := tensor.Elements[int32](&p.Positions), tensor.Elements[int32](&p.Ends), make([]int, p.Experts)
	used := 0
	for slot, choice := range choices {
		if choice < -1 || choice >= int64(p.Experts) {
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
	for expert, start := 0, 0; expert < p.Experts; expert++ {
		ends[expert] = int32(start)
		end := start + counts[expert]
		for start = tensor.Align(end, p.Alignment); p.ZeroesGaps && end < start; end++ {
			clear(rowOf[byte](&p.Rows.Values, end))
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
		if row := positions[slot]; row >= 0 {
			p.Rows.copyRow(int(row), &p.Tokens, slot/topK)
		}
	})
	return nil
}

// Sum adds up each token's BF16 rows, in FP32 and in the order of its slots. Positions must come from a Packing.
// The rows hold anything afterwards.
type Sum struct {
	Rows, Sums         Rows
	Positions, Weights tensor.View // the second is optional
	Arrived            tensor.View // the Packing's; later tokens' sums hold anything
}

// Run writes the sums.
func (s *Sum) Run(options Options) error {
	rows, tokens, topK := &s.Rows.Values, s.Positions.Size(-2), s.Positions.Size(-1)
	c := tensor.CheckOn(rows.Device, "x")
	s.Rows.check(&c, rows.Size(-2), rows.Size(-1))
	s.Sums.check(&c, tokens, rows.Size(-1))
	c.Dense(&s.Positions, tensor.Int32, tokens, topK)
	if s.Weights.Present() {
		c.Dense(&s.Weights, tensor.Float32, tokens, topK)
	}
	checkArrived(&c, &s.Arrived)
	if c.Err != nil || tokens == 0 {
		return c.Err
	}
	if rows.Device != tensor.CPU {
		return sumRows.launch(rows.Device, strips(tokens, rows.Size(-1)), 0, options, unsafe.Pointer(&sumParams{
			rows: paramsOf(&s.Rows), sums: paramsOf(&s.Sums), positions: s.Positions.Address(),
			weights: s.Weights.Address(), arrived: s.Arrived.Address(), count: int32(tokens), topk: int32(topK),
			width: int32(rows.Size(-1)), discards: s.discards(),
		}))
	}
	cpu.Parallel(tokens, func(token int) {
		weights := slices.Repeat([]float32{1}, topK)
		if s.Weights.Present() {
			weights = rowOf[float32](&s.Weights, token)
		}
		var offsets []int64
		var factors []float32
		for slot, row := range rowOf[int32](&s.Positions, token) {
			if row >= 0 {
				offsets, factors = append(offsets, int64(row)*int64(rows.Stride(-2))), append(factors, weights[slot])
			}
		}
		cpu.SumRows(rowOf[uint16](rows, 0), offsets, factors, rowOf[uint16](&s.Sums.Values, token))
	})
	return nil
}

// discards says that the rows are whole cache lines, and few enough to be in L2 still.
func (s *Sum) discards() bool {
	const lineBytes, cachedBytes = 128, 32 << 20
	rows := &s.Rows.Values
	return (int(rows.Address())|2*rows.Stride(-2)|2*rows.Size(-1))%lineBytes == 0 && 2*rows.Count() <= cachedBytes
}
