package moe

import (
	"math"
	"unsafe"

	"moego/pkg/tensor"
)

// A GPU numbers the slots in spans, a block to each: see kernels/moe/numbering.cuh.
const (
	spanSlots = 512
	maxSpans  = 64      // since every block reads the counts of all
	maxCounts = 8192    // in a block's shared memory
	fewSlots  = threads // which every block numbers by itself, to spare a launch
)

// everyBlock stands for the number of a grid's blocks, whatever that is.
const everyBlock = math.MaxInt32

// spans is 1 for as long as that is quicker than a second kernel.
func (p *packing) spans() int {
	if p.TopKIdx.Count() <= 2*spanSlots {
		return 1
	}
	return min(tensor.CeilDiv(p.TopKIdx.Count(), spanSlots), maxSpans)
}

// packOnGPU numbers the slots once for a pass. A copy to a slot's row must wait for its number, so it usually takes a
// launch of its own. Casting the tokens for a GEMM that gathers them needs no numbers, and shares the launch.
func (p *packing) packOnGPU(o *Options, tokens, rows *Rows) (err error) {
	x, spans, warps := &tokens.Values, p.spans(), min(blockWarps, maxCounts/p.experts)
	params := packParams{tokens: paramsOf(tokens), rows: paramsOf(rows), width: int32(x.Size(-1)), zeroesGaps: p.zeroesGaps}
	params.numbering = numberParams{
		choices: p.choicesParams(p.experts), spanCounts: p.spanCounts.Address(), positions: p.positions.Address(),
		sources: p.sources.Address(), ends: p.ends.Address(), spans: int32(spans), countingWarps: int32(warps),
		alignment: int32(p.alignment), capacity: int32(p.capacity), slotsPerSource: int32(p.TopKIdx.Size(-1)),
	}
	if p.slots.Present() {
		params.numbering.sources, params.numbering.slotsPerSource = p.slots.Address(), 1
	}
	if p.counters.Present() {
		params.numbering.counterWords, params.numbering.counters = p.counters.Address(), int32(p.counters.Count())
	}
	if params.numbering.choices.badExpert, err = badExpert.AddressOn(int(x.Device)); err != nil {
		return err
	}
	numbering, copies := grid{firstBlocks: spans, sharedBytes: 4 * warps * p.experts}, 0
	if rows.Values.Present() {
		copies = runs(x.Size(-2), x.Size(-1))
	}
	if p.zeroesGaps {
		copies = max(copies, strips(min(p.experts, p.TopKIdx.Count()), x.Size(-1)))
	}
	launch := func(g grid, numberingBlocks int) error {
		params.numberingBlocks, params.firstCopyingBlock = int32(numberingBlocks), int32(g.firstBlocks)
		return packingProgram.launch("pack_rows", x.Device, g, o, unsafe.Pointer(&params))
	}

	if p.isNumbered {
		params.numbering.sources = p.sources.Address()
		return launch(grid{units: copies}, 0)
	}
	p.isNumbered = true
	if spans > 1 {
		if err := packingProgram.launch("count_slots", x.Device, numbering, o, unsafe.Pointer(&params.numbering)); err != nil {
			return err
		}
	}
	switch {
	case p.sources.Present() || !rows.Values.Present():
		numbering.units = copies
		return launch(numbering, spans)
	case p.TopKIdx.Count() <= fewSlots:
		return launch(grid{units: copies, sharedBytes: numbering.sharedBytes}, everyBlock)
	}
	if err := launch(numbering, spans); err != nil {
		return err
	}
	return launch(grid{units: copies}, 0)
}

func (in *Inputs) choicesParams(experts int) choicesParams {
	ids := &in.TopKIdx
	params := choicesParams{
		ids: ids.Address(), arrived: in.Arrived.Address(), tokens: int32(ids.Size(-2)), topk: int32(ids.Size(-1)), experts: int32(experts),
	}
	params.idWords = int32(ids.DType.Bytes() / 4)
	if in.AllExperts {
		params.ids, params.idWords = in.Tokens.Values.Address(), 0 // a word that kernels may read
	}
	return params
}
