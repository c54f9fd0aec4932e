package gpu

import (
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/jit"
)

const (
	// Two blocks of this size fit an SM, so that the next call can be set up while this one runs.
	blockThreads = 512
	// A call through the rings has few SMs, and needs as many warps as those can hold to have enough bytes in flight.
	ringThreads = 1024
)

// The files of entry points, in kernels/exchange.
const (
	slotsFile     = "slots.cu"
	ringsFile     = "rings.cu"
	internodeFile = "internode.cu"
)

// variant is one of the exchange's programs. call.cuh describes the choices.
type variant struct {
	file                     string
	packed, mayMask, crosses bool
}

var (
	routedRings = variant{file: ringsFile, mayMask: true}
	packedRings = variant{file: ringsFile, packed: true}
	headerJobs  = variant{file: internodeFile, mayMask: true, crosses: true}
)

// slotsVariant has no separate program for ranks that cross between islands and do not mask, which would gain nothing.
func slotsVariant(packed, shrinks, crosses bool) variant {
	return variant{file: slotsFile, packed: packed, mayMask: !packed && (shrinks || crosses), crosses: crosses}
}

func (v variant) program() jit.Program {
	threads, blocksPerSM := blockThreads, 2
	if v.file == ringsFile {
		threads, blocksPerSM = ringThreads, 1
	}
	return jit.Program{File: "exchange/" + v.file, Portable: true, Structs: kernelStructs, Constants: map[string]any{
		"PACKED": v.packed, "MAY_MASK": v.mayMask, "CROSSES": v.crosses, "THREADS": threads, "BLOCKS_PER_SM": blocksPerSM,
		"TRACES_WRITES": tracesWrites(), "MAX_RING_ROWS": protocol.MaxTokens, "SKIPPED_WEIGHT": protocol.SkippedWeight,
		"MAX_RANKS": protocol.MaxRanks, "MAX_EXPERTS": protocol.MaxExperts, "MAX_BLOCKS": protocol.MaxBlocks,
		"PART_CHANNELS": protocol.PartChannels, "PART_SCALES": protocol.PartScales, "STRIP_CHANNELS": protocol.StripChannels,
		"SIGNAL_VALUE_BITS": protocol.SignalValueBits, "SIGNATURE_FIELDS": protocol.SignatureFields,
		"DISPATCH_ID_FIELD": protocol.DispatchIDField, "REFUSAL_KIND": protocol.RefusalKind,
		"INVALID_DISPATCH_ID": protocol.InvalidDispatchID, "MASK_GENERATIONS": protocol.MaskGenerations,
		"GENERATION_SHIFT": protocol.GenerationShift, "FORMAT_PLAIN": protocol.Plain, "FORMAT_FP8": protocol.FP8,
		"FORMAT_FP8_PACKED_EXPONENTS": protocol.FP8PackedExponents, "FORMAT_NVFP4_EXPONENTS": protocol.NVFP4Exponents,
	}}
}

type kernelsKey struct {
	device int
	variant
}

var loadedKernels jit.Memo[kernelsKey, jit.Kernels]

func (v variant) load(device *cuda.Device) (jit.Kernels, error) {
	return loadedKernels.Get(kernelsKey{device.Ordinal, v}, func() (jit.Kernels, error) {
		return v.program().LoadAll(device, sharedBytes(1, protocol.MaxExperts))
	})
}

// loadKernels compiles the programs that the buffer can use side by side.
func (g *backend) loadKernels() (err error) {
	packed := g.IsElastic()
	programs := map[*jit.Kernels]variant{g.slotKernels(!packed): slotsVariant(packed, g.Shrinks, g.crosses())}
	if g.RingBytes > 0 {
		programs[&g.routedRings] = routedRings
	}
	if g.crosses() {
		programs[&g.headerJobs] = headerJobs
	} else if packed {
		programs[&g.packedRings] = packedRings
	}
	var compiling sync.WaitGroup
	for _, v := range programs {
		compiling.Go(jit.Beside(func() { _, _ = v.load(g.device) }))
	}
	compiling.Wait()
	for target, v := range programs {
		if *target, err = v.load(g.device); err != nil {
			return err
		}
	}
	return nil
}

// sharedBytes holds each rank's address and token count, and a dispatch's Offsets. No launch takes more than it does for
// one rank with all the experts.
func sharedBytes(ranks, experts int) int { return 12*ranks + 4*(ranks+2)*(experts/ranks+1) }
