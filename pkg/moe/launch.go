package moe

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The twins of the structs in kernels/moe.
type (
	rowsParams struct {
		values, scales               uint64
		pitch, rowStride, wordStride int
	}

	packParams struct {
		tokens, rows                                                 rowsParams
		topKIdx, places, counts, positions, ends, badExpert, arrived uint64
		count, topK, experts, width, alignment, capacity             int32
		zeroesGaps                                                   bool
	}

	sumParams struct {
		rows, sums                  rowsParams
		positions, weights, arrived uint64
		count, topK, width          int32
		discards                    bool
	}

	activateParams struct {
		gateUp, out  rowsParams
		count        int
		width        int32
		limit        float32
		roundsScales bool
	}

	interleavedParams struct {
		gateUp, out     rowsParams
		weights, end    uint64
		capacity, width int32
		limit           float32
	}

	backwardParams struct {
		gateUp, gradients                   rowsParams
		positions, weights, weightGradients uint64
		slots, width                        int32
		limit                               float32
	}
)

const (
	threads      = 256
	blockWarps   = threads / 32
	blocksPerSM  = 4 // which leaves room for the next kernel to start up
	warpChannels = 32 * laneChannels
)

type kernel int

// The kernels, in the order of their names.
const (
	countSlots kernel = iota
	packRows
	sumRows
	activate
	activateBackward
	activateInterleaved
)

var (
	kernelNames = []string{
		"moego_count_slots", "moego_pack_rows", "moego_sum_rows", "moego_activate", "moego_activate_backward", "moego_activate_interleaved",
	}
	program = jit.Program{File: "moe/layer.cu", Portable: true, Constants: map[string]any{
		"THREADS": threads, "PACK_PARAMS_BYTES": unsafe.Sizeof(packParams{}), "SUM_PARAMS_BYTES": unsafe.Sizeof(sumParams{}),
		"ACTIVATE_PARAMS_BYTES": unsafe.Sizeof(activateParams{}), "BACKWARD_PARAMS_BYTES": unsafe.Sizeof(backwardParams{}),
		"INTERLEAVED_PARAMS_BYTES": unsafe.Sizeof(interleavedParams{}),
	}}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

// Options affect order, never the result.
type Options struct {
	Stream    cuda.Stream
	Dependent bool // overlap the set-up with the previous kernel
}

func paramsOf(r *Rows) rowsParams {
	pitch := r.Values.Stride(-2) * r.Values.DType.Bytes()
	return rowsParams{r.Values.Address(), r.Scales.Address(), pitch, r.Scales.Stride(-2), r.Scales.Stride(-1)}
}

func strips(rows, width int) int { return rows * tensor.CeilDiv(width, warpChannels) }

// launch runs a kernel whose warps share some units of work. The one that counts has a block for each instead.
func (k kernel) launch(on tensor.Device, units, sharedBytes int, options Options, parameters unsafe.Pointer) error {
	device, err := cuda.Get(int(on))
	if err != nil {
		return err
	}
	kernels, err := loadedKernels.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return program.Load(device, 4*MaxExperts, kernelNames...)
	})
	if err != nil {
		return err
	}
	launch := cuda.Launch{Blocks: units, Threads: threads, SharedBytes: sharedBytes, Dependent: options.Dependent, Stream: options.Stream}
	if k != countSlots {
		launch.Blocks = max(1, min(tensor.CeilDiv(units, blockWarps), blocksPerSM*device.SMs))
	}
	return device.Do(func() error { return kernels[k].Launch(launch, parameters) })
}
