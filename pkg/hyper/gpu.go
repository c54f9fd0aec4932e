package hyper

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// params is what Go passes to kernels/hyper/prenorm.cu.
type params struct {
	a                                                uint64 `cuda:"const u16*"`
	b                                                uint64 `cuda:"const float*"`
	d, squares                                       uint64 `cuda:"float*"`
	aRowStride, bRowStride, dSplitStride, dRowStride int
	squaresSplitStride, squaresRowStride             int
	m, n, k                                          int32
	rowTiles, columnTiles                            int32
	splitUnits, longerSplits                         int32 // the first `longerSplits` have one unit more
}

type kernelKey struct {
	device int
	kernel kernel
}

var loadedKernels jit.Memo[kernelKey, []cuda.Kernel]

// runOnGPU is not done if that would take a compile that it may not make.
func (p *Problem) runOnGPU(options *Options, mayCompile bool) (done bool, err error) {
	device, err := cuda.Get(int(p.A.Device))
	if err != nil {
		return true, err
	}
	sms := device.SMs
	if options.SMs > 0 {
		sms = min(sms, options.SMs)
	}
	k := choose(p.m(), p.n(), p.splits(), sms)
	if options.Tile != nil {
		k = kernelFor(*options.Tile, p.n())
	}
	key := kernelKey{device.Ordinal, k}
	if _, ready := loadedKernels.Peek(key); !ready && !mayCompile {
		return false, nil
	}
	loaded, err := loadedKernels.Get(key, func() ([]cuda.Kernel, error) {
		return k.program().Load(device, k.sharedBytes(), "moego_tf32_hc_prenorm_gemm")
	})
	if err != nil || options.CompileOnly {
		return true, err
	}

	launch := cuda.Launch{
		Blocks: k.blocks(p.m(), p.n(), p.splits()), Threads: threads, SharedBytes: k.sharedBytes(),
		Dependent: options.Dependent, Stream: options.Stream,
	}
	arguments := p.paramsFor(k)
	return true, device.Do(func() error { return loaded[0].Launch(launch, unsafe.Pointer(&arguments)) })
}

func (p *Problem) paramsFor(k kernel) params {
	units, longer := p.shares()
	return params{
		a: p.A.Address(), b: p.B.Address(), d: p.D.Address(), squares: p.Squares.Address(),
		aRowStride: p.A.Stride(-2), bRowStride: p.B.Stride(-2), dSplitStride: p.D.Stride(-3), dRowStride: p.D.Stride(-2),
		squaresSplitStride: p.Squares.Stride(-2), squaresRowStride: p.Squares.Stride(-1),
		m: int32(p.m()), n: int32(p.n()), k: int32(p.k()),
		rowTiles: int32(tensor.CeilDiv(p.m(), k.Rows)), columnTiles: int32(tensor.CeilDiv(p.n(), k.columns)),
		splitUnits: int32(units), longerSplits: int32(longer),
	}
}
