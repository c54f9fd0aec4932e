package ep

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
)

const blockThreads = 512

// Two blocks fit an SM, so that the next call can be set up while this one runs.
var (
	program        = programOf("exchange/low_latency.cu", blockThreads, 2, false)
	maskingProgram = programOf("exchange/low_latency.cu", blockThreads, 2, true)
)

func programOf(file string, threads, blocksPerSM int, mayMask bool) jit.Program {
	return jit.Program{File: file, Portable: true, Structs: kernelStructs, Constants: map[string]any{
		"MAX_RANKS": MaxRanks, "THREADS": threads, "BLOCKS_PER_SM": blocksPerSM, "MAX_BLOCKS": maxBlocks, "PART_CHANNELS": partChannels,
		"SIGNATURE_FIELDS": signatureFields, "DISPATCH_ID_FIELD": dispatchIDField, "REFUSAL_KIND": refusalKind, "BAD_EXPERT_SIGNAL": badExpertSignal,
		"MAY_MASK": mayMask, "INVALID_DISPATCH_ID": invalidDispatchID, "MASK_GENERATIONS": maskGenerations, "GENERATION_SHIFT": generationShift,
		"PART_SCALES": partScales,
	}}
}

var loadedKernels, loadedMaskingKernels jit.Memo[int, map[string]cuda.Kernel]

func loadLowLatencyKernels(device *cuda.Device, shrinks bool) (map[string]cuda.Kernel, error) {
	names := []string{"dispatch_bf16", "dispatch_fp8", "dispatch_nvfp4", "combine", "send_finished", "refuse"}
	if shrinks {
		return loadKernels(&loadedMaskingKernels, maskingProgram, device, append(names, "check_liveness", "edit_mask")...)
	}
	return loadKernels(&loadedKernels, program, device, names...)
}

// loadKernels returns a program's kernels by their names, less the prefix that they all have.
func loadKernels(loaded *jit.Memo[int, map[string]cuda.Kernel], program jit.Program, device *cuda.Device, names ...string) (map[string]cuda.Kernel, error) {
	return loaded.Get(device.Ordinal, func() (map[string]cuda.Kernel, error) {
		var symbols []string
		for _, name := range names {
			symbols = append(symbols, "moego_"+name)
		}
		found, err := program.Load(device, placesBytes(1, MaxExperts), symbols...)
		kernels := map[string]cuda.Kernel{}
		for i, kernel := range found {
			kernels[names[i]] = kernel
		}
		return kernels, err
	})
}

func addressOf[T any](mapped *T) uint64 { return uint64(uintptr(unsafe.Pointer(mapped))) }

// sharedBytes holds each rank's address and token count, and a word for each rank and expert.
func sharedBytes(ranks, experts int) int { return 16*ranks + 4*experts }

func dispatchParamsOf(c *call, common callParams) dispatchParams {
	s, t, d := c.shape, &c.tokens, &c.delivery
	return dispatchParams{
		call: common, x: t.X.Address(), topkIdx: t.TopKIdx.Address(),
		received: receivedParams{
			rows: d.Rows.Address(), scales: d.Scales.Address(), scalePitch: s.ScalePitch(), scaleWords: s.ScaleWords(c.format),
		},
		counts: d.Counts.Address(), cumulativeCounts: t.CumulativeCounts.Address(), sourceTokens: d.SourceTokens.Address(),
		runs: d.Runs.Address(), routes: routesParams{data: d.Routes.Address()},
		casting: castingParams{globalScale: t.GlobalScale.Address(), format: c.format},
	}
}

func combineParamsOf(c *call, common callParams) combineParams {
	r := &c.results
	return combineParams{
		call: common, x: r.X.Address(), topkIdx: r.TopKIdx.Address(), topkWeights: r.TopKWeights.Address(),
		out: r.Out.Address(), routes: routesParams{data: r.Routes.Address()},
	}
}
