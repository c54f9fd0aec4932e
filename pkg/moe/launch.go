package moe

import (
	"unsafe"

	"moego/kernels/cpu"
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

	choicesParams struct {
		ids                   uint64 `cuda:"const int*"`
		arrived               uint64 `cuda:"const int*"` // optional
		badExpert             uint64 `cuda:"u64*"`
		idWords               int32  // of an id; 0 if each token takes every expert
		tokens, topk, experts int32
	}

	numberParams struct {
		choices              choicesParams `cuda:"Choices"`
		spanCounts           uint64        `cuda:"int*"` // [spans][experts]
		positions            uint64        `cuda:"int*"` // [tokens][topk]: the slot's row
		sources              uint64        `cuda:"int*"` // optional: each row's slot, divided by slotsPerSource
		ends                 uint64        `cuda:"int*"` // [experts]: each one's end row; the next starts at a multiple of the alignment
		counterWords         uint64        `cuda:"u32*"` // to set to zero
		counters             int32
		spans, countingWarps int32
		alignment            int32
		slotsPerSource       int32
		capacity             int32 // in rows
	}

	packParams struct {
		numbering         numberParams `cuda:"NumberParams"`
		tokens, rows      rowsParams   `cuda:"Rows"`
		numberingBlocks   int32        // the first so many number the slots
		firstCopyingBlock int32        // 0 if the copies need the numbers, as those that zero the gaps do
		width             int32
		zeroesGaps        bool
	}

	sumParams struct {
		choices            choicesParams `cuda:"Choices"`
		rows, addend, sums rowsParams    `cuda:"Rows"`
		positions          uint64        `cuda:"const int*"`
		weights            uint64        `cuda:"const float*"` // or null for ones
		width              int32
		discards           bool
	}

	activateParams struct {
		gateUp, out               rowsParams `cuda:"Rows"`
		weights                   uint64     `cuda:"const float*"` // for activate_interleaved
		end                       uint64     `cuda:"const int*"`   // optional: of the rows that exist
		count                     int
		width                     int32
		swiglu                    cpu.SwigluForm
		roundsScales, interleaved bool
	}

	backwardParams struct {
		kept            keptParams `cuda:"KeptRows"` // the gates and ups
		gateUp          rowsParams `cuda:"Rows"`     // gets their gradients, and may be the same rows
		gradients       rowsParams `cuda:"Rows"`     // of the activations, less the slots' weights; becomes the activations times those weights
		positions       uint64     `cuda:"const int*"`
		weights         uint64     `cuda:"const float*"`
		weightGradients uint64     `cuda:"float*"`
		slots, width    int32
		swiglu          cpu.SwigluForm
	}
)

const (
	threads      = 256
	blockWarps   = threads / 32
	blocksPerSM  = 4 // which leaves room for the next kernel to start up
	warpChannels = 32 * laneChannels
	runStrips    = 4 // the strips of a token that a warp copies at once, each of warpChannels
)

// program is one of several, so that a pass does not wait for kernels to compile that it does not use.
type program struct {
	jit.Program
	loaded jit.Memo[int, jit.Kernels]
}

var (
	constants = map[string]any{"THREADS": threads, "BLOCKS_PER_SM": blocksPerSM, "RUN_STRIPS": runStrips, "MAX_EXPERTS": MaxExperts}

	packingProgram = &program{Program: jit.Program{File: "moe/packing.cu", Portable: true, Constants: constants, Structs: jit.Structs{
		"NumberParams": numberParams{}, "PackParams": packParams{}, "SumParams": sumParams{},
	}}}
	activationProgram = &program{Program: jit.Program{File: "moe/activation.cu", Portable: true, Constants: constants, Structs: jit.Structs{
		"ActivateParams": activateParams{}, "BackwardParams": backwardParams{},
	}}}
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

func runs(rows, width int) int { return rows * tensor.CeilDiv(width, runStrips*warpChannels) }

func (p *program) load(on tensor.Device) (*cuda.Device, jit.Kernels, error) {
	device, err := cuda.Get(int(on))
	if err != nil {
		return nil, nil, err
	}
	kernels, err := p.loaded.Get(device.Ordinal, func() (jit.Kernels, error) { return p.LoadAll(device, 4*maxCounts) })
	return device, kernels, err
}

// grid is a kernel's work.
type grid struct {
	firstBlocks int // that have work of their own
	units       int // that the warps of the others share
	sharedBytes int
	fillsSMs    bool // for a kernel whose warps each have little in flight
}

func (p *program) launch(name string, on tensor.Device, g grid, o *Options, parameters unsafe.Pointer) error {
	device, kernels, err := p.load(on)
	if err != nil {
		return err
	}
	mostBlocks := blocksPerSM * device.SMs
	if g.fillsSMs {
		mostBlocks *= 2
	}
	blocks := max(1, g.firstBlocks+min(tensor.CeilDiv(g.units, blockWarps), mostBlocks))
	launch := cuda.Launch{Blocks: blocks, Threads: threads, SharedBytes: g.sharedBytes, Dependent: o.Dependent, Stream: o.Stream}
	return device.Do(func() error { return kernels[name].Launch(launch, parameters) })
}
