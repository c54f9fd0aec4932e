package gemm

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The twins of the structs in kernels/gemm/config.cuh.
type (
	faults struct{ countOutOfRange, stalled atomic.Uint64 }

	scales struct {
		data                                uint64
		groupStride, rowStride, blockStride int
	}

	params struct {
		a, b, d                      cuda.TensorMap
		aScales, bScales             scales
		dData                        uint64
		dGroupStride, dRowStride     int
		counts, faults               uint64
		groups, m, n                 int32
		kStages, aBoxRows, bandTiles int32
	}
)

const (
	warpRows = 16
	bandRows = 2048 // of A, which stay in L2 while a band's columns pass
)

type kernelKey struct {
	device int
	tile   Tile
}

type loadedKernel struct {
	kernel cuda.Kernel
	faults *faults
}

var (
	loadedKernels jit.Memo[kernelKey, loadedKernel]
	deviceFaults  jit.Memo[int, *faults]
)

func loadKernel(device *cuda.Device, tile Tile) (loadedKernel, error) {
	kernels, err := tile.Program().Load(device, tile.sharedBytes(), "moego_gemm_fp8")
	if err != nil {
		return loadedKernel{}, err
	}
	record, err := deviceFaults.Get(device.Ordinal, func() (record *faults, err error) {
		err = device.SetUp(func() (err error) {
			record, err = cuda.AllocateMapped[faults]()
			return err
		})
		return record, err
	})
	return loadedKernel{kernels[0], record}, err
}

// take reports, once, what an earlier kernel on the device found wrong.
func (f *faults) take() error {
	if f.countOutOfRange.Load() != 0 {
		if word := f.countOutOfRange.Swap(0); word != 0 {
			return fmt.Errorf("an earlier masked GEMM clamped a count, and this call has not run: %w",
				countOutOfRange(int(word>>32)-1, int(int32(word))))
		}
	}
	if f.stalled.Load() != 0 && f.stalled.Swap(0) != 0 {
		return errors.New("internal error in moego: an earlier GEMM stalled, and its output is incomplete")
	}
	return nil
}

func runOnGPU(p *Problem, options *Options, mayCompile bool) (done bool, err error) {
	device, err := cuda.Get(int(p.D.Device))
	if err != nil {
		return true, err
	}
	if p.k() == 0 {
		width := p.n() * p.D.DType.Bytes()
		return true, device.Do(func() error {
			return cuda.Memory(p.D.Address()).ZeroRows(p.m(), width, max(width, p.D.Stride(-2)*p.D.DType.Bytes()), options.Stream)
		})
	}
	w := Workload{Form: p.Form, Groups: p.groups(), N: p.n(), K: p.k(), Limits: options.Limits}
	if w.Limits.SMs <= 0 || w.Limits.SMs > device.SMs {
		w.Limits.SMs = device.SMs
	}
	key := kernelKey{device.Ordinal, plan(w, p.likelyRows())}
	if options.Tile != nil {
		if key.tile = *options.Tile; !key.tile.fits(w.K, w.Limits.SMs) {
			return true, fmt.Errorf("tile %+v does not fit K = %d on %d SMs", key.tile, w.K, w.Limits.SMs)
		}
	}
	loaded, ok := loadedKernels.Peek(key)
	if !ok {
		if !mayCompile {
			return false, nil
		}
		if loaded, err = loadedKernels.Get(key, func() (loadedKernel, error) { return loadKernel(device, key.tile) }); err != nil {
			return true, err
		}
	}
	if err := loaded.faults.take(); err != nil {
		return true, err
	}
	return true, device.Do(func() error { return launch(p, options, key.tile, loaded, w.Limits.SMs) })
}

func (p *Problem) likelyRows() int {
	if p.Form == Masked {
		return min(p.ExpectedM, p.m())
	}
	return p.m()
}

// aBoxRows keeps TMA from fetching many rows that do not exist, without splitting full tiles into many boxes.
func (p *Problem) aBoxRows(tile Tile) int {
	if p.Form == Dense {
		return min(tile.Rows, p.m())
	}
	if p.ExpectedM <= 2*warpRows {
		return min(tile.Rows, warpRows)
	}
	return min(tile.Rows, slabRows)
}

func scalesOf(v *tensor.View) scales {
	return scales{v.Address(), v.Stride(-3), v.Stride(-2), v.Stride(-1)}
}

func launch(p *Problem, options *Options, tile Tile, loaded loadedKernel, sms int) error {
	unitRows, unitColumns := tile.unit()
	units := p.groups() * tensor.CeilDiv(p.m(), unitRows) * tensor.CeilDiv(p.n(), unitColumns)
	if units > math.MaxInt32/2 {
		return fmt.Errorf("d has %d elements, which is more than one GEMM can write", p.D.Count())
	}
	arguments := params{
		aScales: scalesOf(&p.A.Scales), bScales: scalesOf(&p.B.Scales),
		dData: p.D.Address(), dGroupStride: p.D.Stride(-3), dRowStride: p.D.Stride(-2),
		counts: p.Counts.Address(), faults: uint64(uintptr(unsafe.Pointer(loaded.faults))),
		groups: int32(p.groups()), m: int32(p.m()), n: int32(p.n()),
		kStages:  int32(tensor.CeilDiv(p.k(), scaleBlock) / tile.StageBlocks),
		aBoxRows: int32(p.aBoxRows(tile)), bandTiles: int32(min(bandRows/unitRows, tensor.CeilDiv(p.m(), unitRows))),
	}
	if err := arguments.a.Encode(&p.A.Values, p.aBoxRows(tile), scaleBlock); err != nil {
		return err
	}
	if err := arguments.b.Encode(&p.B.Values, tile.Columns, scaleBlock); err != nil {
		return err
	}
	if tile.StagedStore {
		if err := arguments.d.Encode(&p.D, warpRows, tile.storeColumns()); err != nil {
			return err
		}
	}
	return loaded.kernel.Launch(cuda.Launch{
		Blocks: min(units, sms/tile.clusterBlocks()) * tile.clusterBlocks(), ClusterBlocks: tile.clusterBlocks(),
		Threads: tile.threads(), SharedBytes: tile.sharedBytes(), Dependent: options.Dependent, Stream: options.Stream,
	}, unsafe.Pointer(&arguments))
}
