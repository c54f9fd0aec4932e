package nvfp4

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// params is what Go passes to kernels/nvfp4/codec.cu.
type params struct {
	wide            uint64 `cuda:"uint4*"`
	codes           uint64 `cuda:"uint2*"`
	scales          uint64 `cuda:"u8*"`
	globalScale     uint64 `cuda:"const float*"`
	blocks          int
	rows, rowBlocks int32
	exponents       bool
}

const maxSize = 1 << 30

var (
	program       = jit.Program{File: "nvfp4/codec.cu", Portable: true, Structs: jit.Structs{"Params": params{}}}
	loadedKernels jit.Memo[int, []cuda.Kernel]
)

// Direction is which way a Cast goes.
type Direction int

// The directions, in the order of their kernels.
const (
	Quantise Direction = iota
	Dequantise
)

// Cast is a stack of BF16 matrices and the same in NVFP4.
type Cast struct{ Wide, Codes, Scales, GlobalScale tensor.View }

// LayoutFor checks a stack of BF16 matrices, and returns their layout in NVFP4.
func LayoutFor(wide *tensor.View, exponents bool) (Layout, error) {
	l := Layout{Matrices: wide.Size(-3), Rows: wide.Size(-2), Channels: wide.Size(-1), Exponents: exponents}
	c := tensor.CheckOn(wide.Device, wide.Name)
	c.Kind(wide, tensor.BFloat16, 3)
	c.Dense(wide, tensor.BFloat16, l.Matrices, l.Rows, l.Channels)
	c.Multiple("in x, the number of channels", l.Channels, GroupChannels)
	c.Range("in x, the number of channels", l.Channels, 0, maxSize)
	c.Range("in x, the number of rows", l.Rows, 0, maxSize)
	c.AlignedRows(wide)
	return l, c.Err
}

// CheckNarrow checks a stack of NVFP4 matrices, before room is made for them in BF16.
func CheckNarrow(codes, scales *tensor.View) error {
	c := tensor.CheckOn(codes.Device, codes.Name)
	c.Kind(codes, tensor.Uint8, 3)
	c.Range("in data, the number of rows", codes.Size(-3), 0, maxSize)
	c.Range("in data, the number of bytes in a row", codes.Size(-2), 0, maxSize/2)
	c.Multiple("in data, the number of bytes in a row", codes.Size(-2), GroupChannels/2)
	l := Layout{Matrices: codes.Size(-1), Rows: codes.Size(-3), Channels: 2 * codes.Size(-2), Exponents: scales.DType == tensor.Int32}
	l.Check(&c, codes, scales)
	return c.Err
}

// Run writes one side of the cast from the other. The scales' type says whether they are exponents.
func (t *Cast) Run(direction Direction, stream cuda.Stream) error {
	l, err := LayoutFor(&t.Wide, t.Scales.DType == tensor.Int32)
	if err != nil {
		return err
	}
	c := tensor.CheckOn(t.Wide.Device, t.Wide.Name)
	l.Check(&c, &t.Codes, &t.Scales)
	CheckGlobalScale(&c, &t.GlobalScale)
	if c.Err != nil || t.Wide.Count() == 0 {
		return c.Err
	}
	if t.Wide.Device == tensor.CPU {
		t.runOnCPU(l, direction)
		return nil
	}
	device, err := cuda.Get(int(t.Wide.Device))
	if err != nil {
		return err
	}
	kernels, err := loadedKernels.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return program.Load(device, 0, "moego_quantise_nvfp4", "moego_dequantise_nvfp4")
	})
	if err != nil {
		return err
	}
	const threads = 256
	p := params{
		wide: t.Wide.Address(), codes: t.Codes.Address(), scales: t.Scales.Address(), globalScale: t.GlobalScale.Address(),
		blocks: t.Wide.Count() / BlockChannels, rows: int32(l.Rows), rowBlocks: int32(l.Channels / BlockChannels), exponents: l.Exponents,
	}
	launch := cuda.Launch{Blocks: tensor.CeilDiv(p.blocks, threads), Threads: threads, Stream: stream}
	return device.Do(func() error { return kernels[direction].Launch(launch, unsafe.Pointer(&p)) })
}

func (t *Cast) runOnCPU(l Layout, direction Direction) {
	wide, codes, global := tensor.Elements[uint16](&t.Wide), tensor.Elements[byte](&t.Codes), *(*float32)(t.GlobalScale.Data)
	cpu.Parallel(l.Matrices*l.Rows, func(row int) {
		for group := range l.Groups() {
			first, scales := row*l.Channels+group*GroupChannels, l.ScaleWord(&t.Scales, row/l.Rows, row%l.Rows, group)
			if direction == Quantise {
				cpu.QuantiseNVFP4Row(wide[first:][:GroupChannels], codes[first/2:], scales, global, l.Exponents)
			} else {
				cpu.DequantiseNVFP4Row(wide[first:][:GroupChannels], codes[first/2:], scales, global, l.Exponents)
			}
		}
	})
}
