package indexer

import (
	"fmt"
	"slices"
	"strings"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// What can be tuned. None of it changes a result.
const (
	hopperRingBytes   = 192 << 10 // the most that a block has on its way from memory
	portableRingBytes = 68 << 10
	requestCost       = 2 // of starting on a request, in spans
)

const (
	spanKeys            = 256
	hopperThreads       = 384
	hopperWarpgroups    = 2
	maxHopperStages     = 32
	maxBatchColumns     = 128 // two such accumulators and 64 weights fit in a thread's registers
	portableThreads     = 256
	portableSharedBytes = 99 << 10
	prepareThreads      = 512
	cleanersPerSM       = 2
	maxTokens           = 4   // one for each of the lanes that share a row of the product
	maxColumns          = 256 // the heads of a block's tokens, which have to fit in shared memory
	firstArchWithFP8    = 89
)

var hopperHeads = []int{8, 16, 32, 64}

// kernel is all that is compiled into one. No count of tokens, keys or pages is.
type kernel struct {
	heads, dim, tokens         int
	paged, mx, fp4, bf16Logits bool
	hopper                     bool
}

// fp8PrefillKernel has all that the number of heads and the GPU decide.
func fp8PrefillKernel(heads, arch int) kernel {
	k := kernel{heads: heads, tokens: maxTokens, hopper: arch == jit.Hopper && slices.Contains(hopperHeads, heads)}
	if k.columns() > maxColumns {
		k.tokens /= 2
	}
	return k
}

func (p *Problem) kernelFor(arch int) kernel {
	k := fp8PrefillKernel(p.heads(), arch)
	k.dim, k.paged, k.mx, k.fp4, k.bf16Logits = p.dim(), p.paged(), p.mx(), p.fp4(), p.BF16Logits
	if p.paged() && p.nextN() <= 2 {
		k.tokens = p.nextN()
	}
	keys, _ := p.pages()
	suitsTMA := keys.Count() > 0 && keys.HasAlignedRows()
	k.hopper = k.hopper && !k.mx && suitsTMA
	return k
}

func (k kernel) name() string {
	if k.paged {
		return "moego_paged_mqa_logits"
	}
	return "moego_mqa_logits"
}

func (k kernel) columns() int { return k.tokens * tensor.Align(k.heads, headsPerTile) }

// groupTokens is how many unpaged tokens a block works on at once.
func (k kernel) groupTokens() int {
	if k.hopper {
		return hopperWarpgroups * k.tokens
	}
	return k.tokens
}

func (k kernel) threads() int {
	if k.hopper {
		return hopperThreads
	}
	return portableThreads
}

// ring lays out shared memory: what is left beside the heads goes to stages of keys.
func (k kernel) ring(gpu cuda.Properties) (stages, sharedBytes int) {
	const swizzleAlignment, barrierBytes = 1024, 1024
	rowBytes, operandBytes := k.dim, k.dim
	if k.fp4 {
		rowBytes /= 2
	}
	if k.mx || gpu.Arch < firstArchWithFP8 {
		operandBytes *= 2
	}
	stageBytes := spanKeys * (rowBytes + scaleBytes)
	if k.hopper {
		fixed := hopperWarpgroups*tensor.Align(k.columns()*k.dim, swizzleAlignment) + barrierBytes
		stages = min((gpu.SharedBytes-fixed)/stageBytes, hopperRingBytes/(spanKeys*rowBytes), maxHopperStages)
		return stages, tensor.Align(fixed+stages*stageBytes, swizzleAlignment)
	}
	fixed := k.columns() * (operandBytes + scaleBytes)
	stages = min(portableSharedBytes-fixed, portableRingBytes) / stageBytes
	return stages, fixed + stages*stageBytes
}

func commonConstants(threads int) map[string]any {
	return map[string]any{"THREADS": threads, "SPAN_KEYS": spanKeys, "MAX_KEYS": maxKeys, "NO_WORK": noWork}
}

func prepareProgram() jit.Program {
	constants := commonConstants(prepareThreads)
	constants["REQUEST_COST"] = requestCost
	return jit.Program{File: "indexer/prepare.cu", Portable: true, Constants: constants, Structs: jit.Structs{"Params": prepareParams{}}}
}

func (k kernel) program(gpu cuda.Properties) jit.Program {
	c := commonConstants(k.threads())
	c["KERNEL_NAME"], c["HEADS"], c["DIM"], c["TOKENS"] = k.name(), k.heads, k.dim, k.tokens
	c["PAGED"], c["MX"], c["FP4"], c["BF16_LOGITS"] = k.paged, k.mx, k.fp4, k.bf16Logits
	c["MAX_PAGE_KEYS"] = maxPageKeys
	c["STAGES"], c["SHARED_BYTES"] = k.ring(gpu)
	if !k.hopper {
		return jit.Program{File: "indexer/portable.cu", Portable: true, Constants: c, Structs: jit.Structs{"Params": params{}}}
	}
	columns := min(k.columns(), maxBatchColumns)
	var registers, operands []string
	for i := range columns / 2 {
		registers = append(registers, fmt.Sprintf("%%%d", i+3)) // after the two descriptors and the flag
		operands = append(operands, fmt.Sprintf(`"+f"(sums[%d])`, i))
	}
	c["BATCH_COLUMNS"] = columns
	c["WGMMA_SHAPE"], c["WGMMA_REGISTERS"] = fmt.Sprintf(`"m64n%dk32"`, columns), `"`+strings.Join(registers, ",")+`"`
	c["WGMMA_OPERANDS(sums)"] = strings.Join(operands, ",")
	return jit.Program{File: "indexer/hopper.cu", Constants: c, Structs: jit.Structs{"Params": params{}}}
}
