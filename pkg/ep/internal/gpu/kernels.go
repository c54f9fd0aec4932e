package gpu

import (
	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/jit"
)

const (
	// Two blocks of this size fit an SM, so that the next call can be set up while this one runs.
	blockThreads = 512
	// A warp of the rings spends much of each row in a fence, so a call needs as many warps as its few SMs can hold.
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
	headerJobs  = variant{file: internodeFile, mayMask: true}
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
		"MAX_RANKS": protocol.MaxRanks, "MAX_EXPERTS": protocol.MaxExperts, "MAX_BLOCKS": protocol.MaxBlocks,
		"PART_CHANNELS": protocol.PartChannels, "PART_SCALES": protocol.PartScales, "STRIP_CHANNELS": protocol.StripChannels,
		"SIGNAL_VALUE_BITS": protocol.SignalValueBits, "SIGNATURE_FIELDS": protocol.SignatureFields,
		"DISPATCH_ID_FIELD": protocol.DispatchIDField, "REFUSAL_KIND": protocol.RefusalKind,
		"INVALID_DISPATCH_ID": protocol.InvalidDispatchID, "MASK_GENERATIONS": protocol.MaskGenerations,
		"GENERATION_SHIFT": protocol.GenerationShift,
	}}
}

// entries are the names of a program's kernels, less the prefix that they all have.
func (v variant) entries() (names []string) {
	switch {
	case v.file == internodeFile:
		return []string{
			"write_headers", "read_headers", "watch_transfer", "end_transfer",
			"number_for_islands", "number_for_local_peers", "compact_tokens", "sum_compacted",
		}
	case v == packedRings:
		return []string{"ring_dispatch", "ring_combine"}
	case v == routedRings:
		return []string{"ring_dispatch", "ring_combine", "ring_forward", "layout", "route"}
	}
	names, formats := []string{"combine", "barrier"}, []protocol.Format{protocol.Plain, protocol.FP8}
	if !v.packed {
		names, formats = append(names, "send_finished"), append(formats, protocol.NVFP4)
	}
	for _, format := range formats {
		own := entriesOf(format)
		names = append(names, own.dispatch)
		if v.crosses {
			names = append(names, own.pack, own.forward)
		}
	}
	if v.crosses {
		names = append(names, "pack_partials")
	}
	if v.mayMask {
		names = append(names, "check_liveness", "edit_mask")
	}
	return names
}

// formatEntries are the kernels that FORMAT_ENTRIES in slots.cu defines.
type formatEntries struct{ dispatch, pack, forward string }

func entriesOf(format protocol.Format) formatEntries {
	switch {
	case format == protocol.Plain:
		return formatEntries{"dispatch_plain", "pack_plain", "forward_plain"}
	case format.IsNVFP4():
		return formatEntries{"dispatch_nvfp4", "pack_nvfp4", "forward_nvfp4"}
	}
	return formatEntries{"dispatch_fp8", "pack_fp8", "forward_fp8"}
}

type kernels map[string]cuda.Kernel

type kernelsKey struct {
	device int
	variant
}

var loadedKernels jit.Memo[kernelsKey, kernels]

func (v variant) load(device *cuda.Device) (kernels, error) {
	return loadedKernels.Get(kernelsKey{device.Ordinal, v}, func() (kernels, error) {
		names := v.entries()
		symbols := make([]string, len(names))
		for i, name := range names {
			symbols[i] = "moego_" + name
		}
		found, err := v.program().Load(device, sharedBytes(1, protocol.MaxExperts), symbols...)
		byName := kernels{}
		for i, kernel := range found {
			byName[names[i]] = kernel
		}
		return byName, err
	})
}

// loadAll compiles programs side by side.
func loadAll(device *cuda.Device, programs map[*kernels]variant) (err error) {
	var waits []func()
	for _, v := range programs {
		waits = append(waits, jit.Beside(func() { _, _ = v.load(device) }))
	}
	for _, wait := range waits {
		wait()
	}
	for target, v := range programs {
		if *target, err = v.load(device); err != nil {
			return err
		}
	}
	return nil
}

// sharedBytes holds each rank's address and token count, and a dispatch's Offsets. No launch takes more than it does for
// one rank with all the experts.
func sharedBytes(ranks, experts int) int { return 12*ranks + 4*(ranks+2)*(experts/ranks+1) }
