package scale

import (
	"fmt"
	"math"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/scale/pack.cu.
type (
	source struct {
		bits                                  uint64 `cuda:"const u32*"`
		matrixStride, rowStride, columnStride int
		lossyFault                            uint64 `cuda:"u64*"`
	}

	groups struct {
		entries          uint64 `cuda:"const int*"`
		count, alignment int
		fault            uint64 `cuda:"u64*"`
	}

	mnMajorParams struct {
		source                                 source
		groups                                 groups
		packed                                 uint64 `cuda:"u32*"`
		matrixStride, pitch                    int
		rows, columns, rowsPerScale, hasGroups int
	}

	kGroupedParams struct {
		source                                                     source
		groups                                                     groups
		packed                                                     uint64 `cuda:"u32*"`
		rows, columns, packedRows, kPerScale, hasEnds, mayBePadded int
	}
)

const (
	threads      = 256
	tileWords    = 4
	tileRows     = threads / tileWords
	stripColumns = 4 * threads
)

const (
	mnMajorKernel = iota
	kGroupedKernel
)

var (
	program = jit.Program{File: "scale/pack.cu", Portable: true, Constants: map[string]any{
		"THREADS": threads, "TILE_ROWS": tileRows, "TILE_WORDS": tileWords, "STRIP_COLUMNS": stripColumns,
	}, Structs: jit.Structs{"MNMajorParams": mnMajorParams{}, "KGroupedParams": kGroupedParams{}}}
	// Benchmarks written for DeepGEMM find these by "pack_fp32_into_ue8m0".
	kernelNames   = []string{mnMajorKernel: "moego_pack_fp32_into_ue8m0", kGroupedKernel: "moego_k_grouped_pack_fp32_into_ue8m0"}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

// gpu is a device with the kernels loaded and no fault outstanding.
type gpu struct {
	device  *cuda.Device
	kernels []cuda.Kernel
	faults  *fault.Record
}

func openGPU(ordinal tensor.Device) (g gpu, err error) {
	if g.device, err = cuda.Get(int(ordinal)); err != nil {
		return g, err
	}
	load := func() ([]cuda.Kernel, error) { return program.Load(g.device, 0, kernelNames...) }
	if g.kernels, err = loadedKernels.Get(g.device.Ordinal, load); err != nil {
		return g, err
	}
	if g.faults, err = fault.RecordOf(g.device); err != nil {
		return g, err
	}
	return g, g.faults.Take()
}

func (g *gpu) source(sf *tensor.View) source {
	return source{
		bits: sf.Address(), matrixStride: sf.Stride(-3), rowStride: sf.Stride(-2), columnStride: sf.Stride(-1),
		lossyFault: g.faults.Address(lossyScale),
	}
}

func (g *gpu) groups(entries *tensor.View, alignment int, kind fault.Kind) groups {
	return groups{
		entries: entries.Address(), count: entries.Size(-1), alignment: alignment, fault: g.faults.Address(kind),
	}
}

func (g *gpu) launch(kernel, blocks int, stream cuda.Stream, params unsafe.Pointer) error {
	if blocks > math.MaxInt32 {
		return fmt.Errorf("sf needs %d thread blocks, but a launch may have at most %d", blocks, math.MaxInt32)
	}
	return g.device.Do(func() error {
		return g.kernels[kernel].Launch(cuda.Launch{Blocks: blocks, Threads: threads, Stream: stream}, params)
	})
}

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}

func (p *Packing) runOnGPU(packed *tensor.View, stream cuda.Stream) error {
	g, err := openGPU(packed.Device)
	if err != nil {
		return err
	}
	params := mnMajorParams{
		source: g.source(&p.Scales), groups: g.groups(&p.Ends, p.Alignment, badEnd),
		packed: packed.Address(), matrixStride: packed.Stride(-3), pitch: packed.Stride(-1),
		rows: p.Rows, columns: p.Scales.Size(-1), rowsPerScale: p.RowsPerScale, hasGroups: flag(p.Ends.Present()),
	}
	blocks := packed.Size(-3) * tensor.CeilDiv(p.Rows, tileRows) * tensor.CeilDiv(packed.Size(-1), tileWords)
	return g.launch(mnMajorKernel, blocks, stream, unsafe.Pointer(&params))
}

func (k *KGrouped) runOnGPU(packed *tensor.View, stream cuda.Stream) error {
	g, err := openGPU(packed.Device)
	if err != nil {
		return err
	}
	params := kGroupedParams{
		source: g.source(&k.Scales), groups: g.groups(&k.Groups, k.Alignment, k.groupFault()), packed: packed.Address(),
		rows: k.Scales.Size(-2), columns: packed.Size(-1), packedRows: packed.Size(-2),
		kPerScale: k.KPerScale, hasEnds: flag(k.HasEnds), mayBePadded: flag(k.mayBePadded()),
	}
	blocks := params.packedRows * tensor.CeilDiv(params.columns, stripColumns)
	return g.launch(kGroupedKernel, blocks, stream, unsafe.Pointer(&params))
}
