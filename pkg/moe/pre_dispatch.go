package moe

import (
	"fmt"
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// preDispatchParams has the fields of the struct in kernels/moe/pre_dispatch.cu.
type preDispatchParams struct {
	x, out                              rowsParams `cuda:"Rows"`
	ids                                 uint64     `cuda:"const void*"`
	weights                             uint64     `cuda:"const float*"`
	expertScales                        uint64     `cuda:"const float*"` // optional
	outIDs                              uint64     `cuda:"i64*"`
	outWeights                          uint64     `cuda:"float*"`
	idRowStride, idColumnStride         int
	weightRowStride, weightColumnStride int
	tokens, width, groupSize            int32
	topk, experts                       int32
	slots                               int32 // of the whole buffer
	leastAmax, factor                   float32
	hasExponents, hasWideIDs            bool
}

var preDispatchProgram = &program{Program: jit.Program{
	File: "moe/pre_dispatch.cu", Portable: true, Constants: constants, Structs: jit.Structs{"PreDispatchParams": preDispatchParams{}},
}}

const (
	wordExponents = 4
	warpSlots     = 128 // that a warp copies or clears, unless the grid is at its largest

	// The floors under a group's largest magnitude, as in SGLang's DeepGEMM.
	leastAmaxForExponents = 1e-4
	leastAmaxForFloats    = 1e-10
)

// PreDispatch fills a buffer for Mega MoE. It casts the first tokens to FP8 and copies their choices of experts. The
// buffer's later rows get no experts, and keep their values.
type PreDispatch struct {
	X, IDs, Weights    tensor.View // IDs are int32 or int64
	Out                Rows
	OutIDs, OutWeights tensor.View
	Tokens, GroupSize  int
	HasExponents       bool        // the scales are UE8M0 bytes, four to an int32, and not float32
	Factor             float32     // of every weight
	ExpertScales       tensor.View // optional: a further factor for each expert
}

// Run writes Out, OutIDs and OutWeights.
func (p *PreDispatch) Run(options *Options) error {
	if err := p.check(); err != nil || p.OutIDs.Count() == 0 {
		return err
	}
	if p.X.Device == tensor.CPU {
		cpu.Parallel(p.Tokens, p.castToken)
		p.copyChoices()
		return nil
	}
	width, slots := p.X.Size(-1), p.OutIDs.Count()
	work := grid{units: max(strips(p.Tokens, width), tensor.CeilDiv(slots, warpSlots))}
	return preDispatchProgram.launch("pre_dispatch", p.X.Device, work, options, unsafe.Pointer(&preDispatchParams{
		x: paramsOf(&Rows{Values: p.X}), out: paramsOf(&p.Out), ids: p.IDs.Address(), weights: p.Weights.Address(),
		expertScales: p.ExpertScales.Address(), outIDs: p.OutIDs.Address(), outWeights: p.OutWeights.Address(),
		idRowStride: p.IDs.Stride(-2), idColumnStride: p.IDs.Stride(-1),
		weightRowStride: p.Weights.Stride(-2), weightColumnStride: p.Weights.Stride(-1),
		tokens: int32(p.Tokens), width: int32(width), groupSize: int32(p.GroupSize), topk: int32(p.OutIDs.Size(-1)),
		experts: int32(p.ExpertScales.Size(-1)), slots: int32(slots), leastAmax: p.leastAmax(), factor: p.Factor,
		hasExponents: p.HasExponents, hasWideIDs: p.IDs.DType == tensor.Int64,
	}))
}

func (p *PreDispatch) leastAmax() float32 {
	if p.HasExponents {
		return leastAmaxForExponents
	}
	return leastAmaxForFloats
}

func (p *PreDispatch) check() error {
	scaleType, wordChannels := tensor.Float32, p.GroupSize
	switch {
	case !p.HasExponents && p.GroupSize != scaleBlock:
		return fmt.Errorf("group_size is %d, but must be %d", p.GroupSize, scaleBlock)
	case p.GroupSize != 32 && p.GroupSize != 64 && p.GroupSize != 128:
		return fmt.Errorf("group_size is %d, but must be 32, 64 or 128", p.GroupSize)
	case p.HasExponents:
		scaleType, wordChannels = tensor.Int32, wordExponents*p.GroupSize
	}
	idType := tensor.Int32
	if p.IDs.DType == tensor.Int64 {
		idType = tensor.Int64
	}

	c := tensor.CheckOn(p.X.Device, p.X.Name)
	c.Kind(&p.X, tensor.BFloat16, 2)
	c.Kind(&p.Out.Values, tensor.E4M3, 2)
	c.Kind(&p.OutIDs, tensor.Int64, 2)
	given, width, capacity, topK := p.X.Size(-2), p.X.Size(-1), p.Out.Values.Size(-2), p.OutIDs.Size(-1)
	c.Range("the size of a row of x", width, wordChannels, MaxWidth)
	c.Multiple("the size of a row of x", width, wordChannels)
	c.AlignedRows(&p.X)
	c.Shape(&p.IDs, idType, given, topK)
	c.Shape(&p.Weights, tensor.Float32, given, topK)
	c.Dense(&p.Out.Values, tensor.E4M3, capacity, width)
	c.AlignedRows(&p.Out.Values)
	c.Shape(&p.Out.Scales, scaleType, capacity, width/wordChannels)
	c.NoOverlap(&p.Out.Scales)
	c.Dense(&p.OutIDs, tensor.Int64, capacity, topK)
	c.Dense(&p.OutWeights, tensor.Float32, capacity, topK)
	c.Range("the size of a row of buf_topk_idx", topK, 1, MaxTopK)
	c.Range("the number of elements of buf_topk_idx", p.OutIDs.Count(), 0, MaxSlots)
	c.Range("num_tokens", p.Tokens, 0, min(given, capacity))
	if p.ExpertScales.Present() {
		c.Dense(&p.ExpertScales, tensor.Float32, p.ExpertScales.Size(-1))
		c.Range("the size of expert_scales", p.ExpertScales.Size(-1), 1, MaxExperts)
	}
	return c.Err
}

func (p *PreDispatch) castToken(token int) {
	words := make([]uint32, p.Out.Scales.Size(-1))
	cpu.QuantiseGroups(rowOf[uint16](&p.X, token), rowOf[byte](&p.Out.Values, token), words, p.GroupSize, p.leastAmax(), p.HasExponents)
	for i, word := range words {
		*(*uint32)(p.Out.Scales.At(0, token, i)) = word
	}
}

func (p *PreDispatch) copyChoices() {
	ids, weights, topK := tensor.Elements[int64](&p.OutIDs), tensor.Elements[float32](&p.OutWeights), p.OutIDs.Size(-1)
	for slot := range ids {
		ids[slot], weights[slot] = -1, 0
		if slot < p.Tokens*topK {
			ids[slot], weights[slot] = p.choice(slot/topK, slot%topK)
		}
	}
}

// choice gives a weight of NaN to an expert that has no scale. Mega MoE's call is what reports a bad id.
func (p *PreDispatch) choice(token, column int) (id int64, weight float32) {
	if at := p.IDs.At(0, token, column); p.IDs.DType == tensor.Int64 {
		id = *(*int64)(at)
	} else {
		id = int64(*(*int32)(at))
	}
	weight = *(*float32)(p.Weights.At(0, token, column)) * p.Factor
	switch {
	case !p.ExpertScales.Present() || id < 0:
		return id, weight
	case id >= int64(p.ExpertScales.Size(-1)):
		return id, float32(math.NaN())
	}
	return id, weight * tensor.Elements[float32](&p.ExpertScales)[id]
}
