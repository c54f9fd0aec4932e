package moe

import (
	"errors"
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/gemm"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/moe/few_tokens.cu and vector_product.cuh.
type (
	matricesParams struct {
		Map                                                cuda.TensorMap
		scales                                             uint64 `cuda:"const u32*"`
		scaleExpertStride, scaleRowStride, scaleWordStride int
		k, stages                                          int32
		bundlesPerExpert                                   int32    // the matrices that the map has for each
		lastLoads                                          int32    // that a block has left when it lets the next kernel start
		_                                                  [16]byte // to the alignment of the tensor map
	}

	fewTokensParams struct {
		gateUp, down                            matricesParams `cuda:"Matrices"`
		choices                                 choicesParams  `cuda:"Choices"`
		tokens, activations, addend, sums       rowsParams     `cuda:"Rows"`
		gateUpBias, downBias                    vectorsParams  `cuda:"Vectors"`
		weights                                 uint64         `cuda:"const float*"` // or null for ones
		stalled                                 uint64         `cuda:"u64*"`
		sideBySide                              int32          // the slots that a block of the second kernel multiplies at once
		swiglu                                  cpu.SwigluForm
		activation                              cpu.ActivationForm
		interleavesRows, interleavesScaleBlocks bool
		_                                       [46]byte
	}
)

const (
	productThreads, productRows = 128, 64
	stripRows                   = 16
	blockBytes, stageBlocks     = 128, 2
	stageBytes                  = productRows * stageBlocks * blockBytes
	maxProductStages            = 6
	gateUpLastLoads             = 3 // see matricesParams
	productHeaderBytes          = 2048
	halfSharedBytes             = 113 << 10 // two such blocks fit an SM
	maxSharedBytes              = 227 << 10
)

var stalled = fault.Define(func(int, uint32) error {
	return errors.New("internal error in moego: a layer's kernel stalled, and its output is incomplete")
})

// fewTokensVariant is what is compiled in.
type fewTokensVariant struct{ fp8, fp8Tokens, ownActivation, downBias bool }

type fewTokensKey struct {
	device  int
	variant fewTokensVariant
}

var fewTokensKernels jit.Memo[fewTokensKey, jit.Kernels]

func (v fewTokensVariant) program() jit.Program {
	return jit.Program{File: "moe/few_tokens.cu", Structs: jit.Structs{"Params": fewTokensParams{}}, Constants: map[string]any{
		"FP8": v.fp8, "FP8_TOKENS": v.fp8Tokens, "OWN_ACTIVATION": v.ownActivation, "DOWN_BIAS": v.downBias,
		"THREADS": threads, "RUN_STRIPS": runStrips, "MAX_TOPK": MaxTopK, "MAX_STAGES": maxProductStages, "HEADER_BYTES": productHeaderBytes,
	}}
}

// product is the work of a block of either kernel: see kernels/moe/vector_product.cuh.
type product struct {
	weights            *Weights
	sideBySide, passes int
	interleaved        bool
}

func (p product) kStages() int {
	return tensor.CeilDiv(p.weights.Values.Size(-1)*p.weights.Values.DType.Bytes(), stageBlocks*blockBytes)
}

// sharedBytes has room for the chunks that wgmma reads past the last vector.
func (p product) sharedBytes(stages int) int {
	return productHeaderBytes + stages*stageBytes + p.passes*p.sideBySide*p.kStages()*stageBlocks*(blockBytes+4) + blockBytes
}

// stagesWithin is as many as there are to load, or as fit.
func (p product) stagesWithin(bytes int) int {
	return min(p.passes*p.kStages(), (bytes-p.sharedBytes(0))/stageBytes, maxProductStages)
}

func (p product) describe(m *matricesParams, stages int) error {
	v, s := &p.weights.Values, &p.weights.Scales
	m.scales, m.scaleExpertStride, m.scaleRowStride, m.scaleWordStride = s.Address(), s.Stride(-3), s.Stride(-2), s.Stride(-1)
	m.k, m.stages, m.bundlesPerExpert = int32(v.Size(-1)), int32(stages), 1
	if p.interleaved {
		m.bundlesPerExpert = int32(gemm.BundlesPerGroup(v))
		return gemm.EncodeInterleaved(&m.Map, v, stripRows, blockBytes/v.DType.Bytes())
	}
	return m.Map.Encode(v, stripRows, blockBytes/v.DType.Bytes())
}

// fewTokens is a forward pass in two kernels, which multiply each top-k slot by itself.
type fewTokens struct {
	suits        bool
	gateUp, down product
	activations  tensor.View
}

// layOut says whether the pass should go this way, and takes nothing otherwise.
func (t *fewTokens) layOut(w *workspace, f *Forward) bool {
	topK := f.TopKIdx.Size(-1)
	sideBySide := topK
	if topK > 2 {
		sideBySide = 4
	}
	t.gateUp = product{&f.Experts.GateUp, 1, 1, f.Experts.isInterleaved()}
	t.down = product{&f.Experts.Down, sideBySide, tensor.CeilDiv(topK, sideBySide), false}
	if t.suits = !f.Keeps && !f.Experts.CastsToFP8 && t.isQuicker(f) && t.isPossible(f); t.suits {
		t.activations = w.take("the activations", tensor.BFloat16, f.TopKIdx.Count(), f.Experts.intermediate())
		if f.OutInWorkspace {
			w.place(&f.Out)
		}
	}
	return t.suits
}

// mostSlots is where starting a block for each slot and few columns would cost more than the GEMMs' extra launches.
const mostSlots = 128

// What fewTokens saves and loses against the GEMMs on an H100. Times are in microseconds.
const (
	savedTime        = 5.8 // by having two kernels and not four
	memoryByteTime   = 1 / 3e6
	streamingLoss    = 0.03      // the share of memory's time that small blocks lose
	repeatedByteTime = 1 / 6.4e6 // for weights that another slot has brought into L2
	activationTime   = 1 / 8e3   // for each of a token's activations, which every block of the second kernel casts
	singleSMByteTime = 1 / 7e4
)

// isQuicker compares it with the GEMMs, which read each expert once, but may have too few tiles to keep memory busy.
func (t *fewTokens) isQuicker(f *Forward) bool {
	slots, e := f.TopKIdx.Count(), &f.Experts
	if slots > mostSlots {
		return false
	}
	count, rowBytes := float64(e.count()), float64(e.hidden()*e.Down.Values.DType.Bytes())
	unused := math.Pow(max(0, 1-float64(f.TopKIdx.Size(-1))/count), float64(f.TopKIdx.Size(-2)))
	used, expertBytes := count*(1-unused), float64(e.gateUpRows()+e.intermediate())*rowBytes
	memoryTime := used * expertBytes * memoryByteTime
	lost := streamingLoss*memoryTime + (float64(slots)-used)*expertBytes*repeatedByteTime
	lost += float64(f.TopKIdx.Size(-1)*e.intermediate()) * activationTime
	// The first GEMM has two thirds of the weights, and a tile has 256 bytes for each channel in either format.
	tileTime := 2 * blockBytes * float64(e.hidden()) * singleSMByteTime
	return lost < savedTime+max(0, tileTime-memoryTime*2/3)
}

func (t *fewTokens) isPossible(f *Forward) bool {
	if f.Out.Device == tensor.CPU || f.Out.Count() == 0 || f.Tokens.hasExponents() || f.Experts.Down.hasExponents() || f.Arrived.Present() {
		return false
	}
	if f.Experts.Form.orPlain().NormWeight.Present() {
		return false
	}
	device, err := cuda.Get(int(f.Out.Device))
	if err != nil || device.Arch != jit.Hopper || f.SMs > 0 && f.SMs < device.SMs {
		return false
	}
	canRun := func(p product) bool {
		v := &p.weights.Values
		return v.HasAlignedRows() && (!p.interleaved || gemm.BundlesPerGroup(v) > 0) && p.sharedBytes(2) <= halfSharedBytes
	}
	return canRun(t.gateUp) && canRun(t.down)
}

func (t *fewTokens) run(f *Forward) error {
	device, err := cuda.Get(int(f.Out.Device))
	if err != nil {
		return err
	}
	form := f.Experts.Form.orPlain()
	variant := fewTokensVariant{f.Experts.Down.fp8(), f.Tokens.fp8(), form.hasOwnActivation(), form.DownBias.Present()}
	key := fewTokensKey{device.Ordinal, variant}
	kernels, err := fewTokensKernels.Get(key, func() (jit.Kernels, error) {
		return variant.program().LoadAll(device, maxSharedBytes)
	})
	if err != nil {
		return err
	}
	faults, err := fault.RecordOf(device)
	if err != nil {
		return err
	}
	if err := faults.Take(); err != nil {
		return err
	}

	tokens, slots := f.TopKIdx.Size(-2), f.TopKIdx.Count()
	params := fewTokensParams{
		choices: f.choicesParams(f.Experts.count()), tokens: paramsOf(&f.Tokens), activations: paramsOf(&Rows{Values: t.activations}),
		addend: paramsOf(&Rows{Values: f.Addend}), sums: paramsOf(&Rows{Values: f.Out}), weights: f.TopKWeights.Address(),
		stalled: faults.Address(stalled), sideBySide: int32(t.down.sideBySide), swiglu: f.Experts.Swiglu.Form(),
		interleavesRows: f.Experts.isInterleaved(), interleavesScaleBlocks: f.Experts.Interleaving == gemm.InterleavedAll,
	}
	if f.Experts.Form != nil {
		params.activation = form.activationForm(f.Experts.Swiglu)
		params.gateUpBias, params.downBias = vectorsParamsOf(&form.GateUpBias), vectorsParamsOf(&form.DownBias)
	}
	params.choices.badExpert = faults.Address(badExpert)
	params.gateUp.lastLoads, params.down.lastLoads = gateUpLastLoads, -1 // the second kernel lets the next start by itself

	first := cuda.Launch{Threads: productThreads, Dependent: f.Dependent, Stream: f.Stream}
	second := first
	first.Blocks = slots * tensor.CeilDiv(f.Experts.gateUpRows(), productRows)
	second.Blocks = tokens * tensor.CeilDiv(f.Experts.hidden(), productRows/t.down.sideBySide)
	// With few blocks, short rings leave room for the second kernel's. With many, long ones leave fewer for a last wave.
	firstStages := min(max(3, 3*tensor.CeilDiv(first.Blocks, device.SMs)/2), t.gateUp.stagesWithin(maxSharedBytes))
	secondStages := t.down.stagesWithin(halfSharedBytes)
	first.SharedBytes, second.SharedBytes = t.gateUp.sharedBytes(firstStages), t.down.sharedBytes(secondStages)
	return device.Do(func() error {
		if err := errors.Join(t.gateUp.describe(&params.gateUp, firstStages), t.down.describe(&params.down, secondStages)); err != nil {
			return err
		}
		if err := kernels["gate_up"].Launch(first, unsafe.Pointer(&params)); err != nil {
			return err
		}
		return kernels["down"].Launch(second, unsafe.Pointer(&params))
	})
}
