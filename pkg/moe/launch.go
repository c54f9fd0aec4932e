package moe

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/moe.
type (
	rowsParams struct {
		values                uint64 `cuda:"u8*"`
		scales                uint64 `cuda:"u32*"`
		pitch                 int    // in bytes
		rowStride, wordStride int    // of the scales
	}

	packParams struct {
		tokens, rows         rowsParams `cuda:"Rows"`
		topkIdx              uint64     `cuda:"const i64*"`
		places               uint64     `cuda:"int*"` // [tokens][topk]: how many earlier slots chose the same expert
		counts               uint64     `cuda:"int*"` // [experts]
		positions            uint64     `cuda:"int*"` // [tokens][topk]: the slot's row
		ends                 uint64     `cuda:"int*"` // [experts]: each one's end row; the next starts at a multiple of the alignment
		badExpert            uint64     `cuda:"u64*"`
		arrived              uint64     `cuda:"const int*"` // optional
		count, topk, experts int32
		width, alignment     int32
		capacity             int32 // in rows
		zeroesGaps           bool
		hasFewSlots          bool // no more than a block has threads, so there is no launch to count them
	}

	sumParams struct {
		rows, sums         rowsParams `cuda:"Rows"`
		positions          uint64     `cuda:"const int*"`
		weights            uint64     `cuda:"const float*"` // or null for ones
		arrived            uint64     `cuda:"const int*"`   // optional
		count, topk, width int32
		discards           bool
	}

	activateParams struct {
		gateUp, out  rowsParams `cuda:"Rows"`
		weights      uint64     `cuda:"const float*"` // this and the next are for interleaved rows
		end          uint64     `cuda:"const int*"`   // of the rows that exist
		count        int
		width        int32
		limit        float32
		roundsScales bool
	}

	backwardParams struct {
		gateUp          rowsParams `cuda:"Rows"` // becomes its own gradient
		gradients       rowsParams `cuda:"Rows"` // of the activations, less the slots' weights; becomes the activations times those weights
		positions       uint64     `cuda:"const int*"`
		weights         uint64     `cuda:"const float*"`
		weightGradients uint64     `cuda:"float*"`
		slots, width    int32
		limit           float32
	}
)

const (
	threads      = 256
	blockWarps   = threads / 32
	blocksPerSM  = 4 // which leaves room for the next kernel to start up
	warpChannels = 32 * laneChannels
)

var (
	program = jit.Program{File: "moe/layer.cu", Portable: true, Constants: map[string]any{"THREADS": threads}, Structs: jit.Structs{
		"PackParams": packParams{}, "SumParams": sumParams{},
		"ActivateParams": activateParams{}, "BackwardParams": backwardParams{},
	}}
	loadedKernels jit.Memo[int, jit.Kernels]
)

// Options affect speed and order, never the result.
type Options struct {
	SMs, RowMultiple, ColumnMultiple int // see gemm.Limits
	Stream                           cuda.Stream
	Dependent                        bool // overlap the set-up with the previous kernel
}

func paramsOf(r *Rows) rowsParams {
	pitch := r.Values.Stride(-2) * r.Values.DType.Bytes()
	return rowsParams{
		values: r.Values.Address(), scales: r.Scales.Address(), pitch: pitch, rowStride: r.Scales.Stride(-2),
		wordStride: r.Scales.Stride(-1),
	}
}

func strips(rows, width int) int { return rows * tensor.CeilDiv(width, warpChannels) }

// launch runs a kernel whose warps share some units of work. The one that counts has a block for each instead.
func (o *Options) launch(name string, on tensor.Device, units, sharedBytes int, parameters unsafe.Pointer) error {
	device, err := cuda.Get(int(on))
	if err != nil {
		return err
	}
	kernels, err := loadedKernels.Get(device.Ordinal, func() (jit.Kernels, error) { return program.LoadAll(device, 4*MaxExperts) })
	if err != nil {
		return err
	}
	launch := cuda.Launch{Blocks: units, Threads: threads, SharedBytes: sharedBytes, Dependent: o.Dependent, Stream: o.Stream}
	if name != "count_slots" {
		launch.Blocks = max(1, min(tensor.CeilDiv(units, blockWarps), blocksPerSM*device.SMs))
	}
	return device.Do(func() error { return kernels[name].Launch(launch, parameters) })
}
