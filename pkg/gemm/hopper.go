package gemm

import (
	"errors"
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/gemm/config.cuh.
type (
	scales struct {
		data                               uint64 `cuda:"const u32*"`
		groupStride, rowStride, wordStride int
		rows                               int32
		aligned                            bool // rows are adjacent, and every column starts at a multiple of 16 bytes
	}

	params struct {
		a, b, d                   cuda.TensorMap
		aLow                      cuda.TensorMap // has a box of aLowBoxRows, for the tiles that fit one
		aScales, bScales          scales
		dData                     uint64 `cuda:"u8*"`
		dGroupStride, dRowStride  int    // in bytes
		bData                     uint64 `cuda:"const u8*"`
		bGroupStride, bRowStride  int    // likewise
		aData                     uint64 `cuda:"const u8*"` // this and the next are for a GEMM that gathers
		sources                   uint64 `cuda:"const u32*"`
		counter                   uint64 `cuda:"u32*"` // if the kernel claims
		layout                    uint64 `cuda:"const void*"`
		badLayout, stalled        uint64 `cuda:"u64*"` // fault records
		signals                   uint64 `cuda:"int*"` // optional: see report_tile
		groups, m, n, k           int32
		alignment                 int32
		scaleBlocks               int32  // that the scales have room for
		aGroups, bGroups, dGroups int32  // all ones if the tensor has a matrix for each group, else 0
		aPitch                    uint32 // in bytes
		aBoxRows                  int32  // A is loaded in as many boxes as the tile has rows to fill
		aLowBoxRows               int32  // or noLowBox
		bandUnits                 int32  // about: see UnitAssigner::place
		prefetchedBytes           int32  // of each row of B: see prefetch.cuh
		firstWaveRows             int32  // for each block to prefetch
		prefetchesFirstTile       bool
		accumulates, zeroesGaps   bool
		readsBOnce                bool
		halvesLastWave            bool // see UnitAssigner::assign_window
		roundsScales              bool // this and the next four are for a gated GEMM
		interleavesScaleBlocks    bool
		dScales                   scales
		swiglu                    cpu.SwigluForm
		bundlesPerGroup           int32
		alpha                     float32  // what the product is multiplied by, if kHasAlpha
		scalesMayBePadded         bool     // so a group along K is bad if padding would give it more scales
		aScaleRowsAligned         bool     // a row's scales are adjacent, and start at a multiple of 16 bytes
		_                         [58]byte // to the alignment of the tensor maps
	}
)

const (
	bandRows        = 2048 // of A, which stay in L2 while a band's columns pass
	maxBandUnits    = 8    // with 16 columns, that makes a wave about square
	bandUnitColumns = 256  // wider units need a band that is higher in proportion
)

var stalled = fault.Define(func(int, uint32) error {
	return errors.New("internal error in moego: a GEMM stalled, and its output is incomplete")
})

// blocks is the grid's size. With multicast and an odd number of SMs, one stays idle.
func (j gpuJob) blocks(p *Problem) int {
	clusters := j.units(p)
	if j.halvesLastWave(p.Signals.Present()) {
		clusters *= 2
	}
	return min(clusters, j.sms/j.clusterBlocks()) * j.clusterBlocks()
}

// readsBOnce says that B should leave L2 first, which keeps A there. In a dense problem of one wave, all the blocks
// that need a part of the weights read it at the same time.
func (j gpuJob) readsBOnce(p *Problem) bool {
	isOneWave := p.Form == Dense && j.units(p) <= j.sms/j.clusterBlocks()
	hasLargeWeights := j.FP8 && !j.BRowScales && p.n() > p.m()
	return j.streams(p.Form, p.likelyRows()) || isOneWave && hasLargeWeights
}

func (k Kernel) bandUnits(p *Problem) int {
	unitRows, unitColumns := k.unit()
	return min(bandRows/unitRows, tensor.CeilDiv(p.m(), unitRows), maxBandUnits*max(unitColumns, bandUnitColumns)/bandUnitColumns)
}

// aBoxRows keeps TMA from fetching many rows that do not exist, without splitting full tiles into many boxes.
// A tall FP4 tile has one box, since its height need not be a multiple of a large one.
func (k Kernel) aBoxRows(p *Problem) int {
	divisor := k.Rows & -k.Rows
	switch rows := p.likelyRows(); {
	case k.AMNMajor:
		return subtileRows
	case p.Form.hasWholeRows() || rows >= 4*k.Rows || k.FP4 && k.Rows >= subtileRows:
		return min(k.Rows, p.m())
	case rows <= 2*warpRows:
		return min(divisor, warpRows)
	}
	return min(divisor, subtileRows)
}

func (k Kernel) bBoxRows() int {
	if k.pairsGates() {
		return k.width() / 2
	}
	return k.Columns
}

const noLowBox = -1 // fewer rows than any tile has, even an empty one

// aLowBoxRows is the height of a second box, for low tiles. With whole rows that is the last tile: TMA is slow to fill
// the rows that lie outside a tensor, and more so the more SMs ask for them. Otherwise it is for halved tiles.
func (k Kernel) aLowBoxRows(p *Problem) int {
	lastRows := p.m() % k.Rows
	switch {
	case k.AMNMajor || k.GroupMaps || k.Gathers:
		return noLowBox
	case p.Form.hasWholeRows() && lastRows != 0 && lastRows != p.m():
		return lastRows
	case k.mayHalve() && k.aBoxRows(p) == k.Rows:
		return k.Rows / 2
	}
	return noLowBox
}

func scalesOf(v *tensor.View) scales {
	s := scales{data: v.Address(), groupStride: v.Stride(-3), rowStride: v.Stride(-2), wordStride: v.Stride(-1), rows: int32(min(v.Size(-2), math.MaxInt32))}
	s.aligned = s.rowStride == 1 && (int(s.data)|4*s.groupStride|4*s.wordStride)%tensor.VectorBytes == 0
	return s
}

// isRowMajorAndAligned says that a row's scales are adjacent, and start at a multiple of 16 bytes.
func (s scales) isRowMajorAndAligned() bool {
	return s.wordStride == 1 && (int(s.data)|4*s.groupStride|4*s.rowStride)%tensor.VectorBytes == 0
}

func groupMask(grouped bool) int32 {
	if grouped {
		return -1
	}
	return 0
}

// encode describes an operand to TMA. An MN-major one is loaded in squares of 64.
func (k Kernel) encode(m *cuda.TensorMap, v *tensor.View, mnMajor bool, boxRows int) error {
	if k.RaggedK {
		return k.encodeRagged(m, v)
	}
	if mnMajor {
		transposed := v.Transposed()
		return m.Encode(&transposed, k.blockK(), k.blockK())
	}
	return m.Encode(v, boxRows, k.blockK())
}

func (k Kernel) encodeB(m *cuda.TensorMap, v *tensor.View) error {
	if k.Interleaved {
		return EncodeInterleaved(m, v, k.bBoxRows(), k.blockK())
	}
	return k.encode(m, v, k.BMNMajor, k.bBoxRows())
}

func (j gpuJob) launchOnHopper(p *Problem, options *Options) error {
	groupedA, groupedB, groupedD := p.Form.grouped()
	arguments := params{
		aScales: scalesOf(&p.A.Scales), bScales: scalesOf(&p.B.Scales),
		dData: p.D.Address(), dGroupStride: p.D.Stride(-3) * p.D.DType.Bytes(), dRowStride: p.D.Stride(-2) * p.D.DType.Bytes(),
		counter: p.Counter, layout: p.Layout.Address(), badLayout: j.faults.Address(p.layoutFault()), stalled: j.faults.Address(stalled), signals: p.Signals.Address(),
		groups: int32(p.groups()), m: int32(p.m()), n: int32(p.n()), k: int32(p.k()),
		alignment: int32(p.Alignment), scaleBlocks: int32(p.scaleBlocks()),
		aGroups: groupMask(groupedA), bGroups: groupMask(groupedB), dGroups: groupMask(groupedD),
		aBoxRows: int32(j.aBoxRows(p)), aLowBoxRows: int32(j.aLowBoxRows(p)), bandUnits: int32(j.bandUnits(p)),
		accumulates: p.accumulates(), zeroesGaps: p.ZeroesGaps, scalesMayBePadded: p.scalesMayBePadded(), alpha: p.Alpha.factor(),
	}
	arguments.aScaleRowsAligned = arguments.aScales.isRowMajorAndAligned()
	if j.Gated {
		arguments.roundsScales, arguments.dScales, arguments.swiglu = p.Gating.RoundsScales, scalesOf(&p.Gating.Scales), p.Gating.Swiglu.Form()
	}
	if j.Interleaved {
		arguments.interleavesScaleBlocks, arguments.bundlesPerGroup = p.Gating.Interleaving == InterleavedAll, int32(BundlesPerGroup(&p.B.Values))
	}
	if j.Gathers {
		arguments.aData, arguments.aPitch = p.A.Values.Address(), uint32(p.A.Values.Stride(-2)*p.A.Values.DType.Bytes())
		arguments.sources = p.Sources.Address()
	}
	arguments.readsBOnce, arguments.halvesLastWave = j.readsBOnce(p), j.halvesLastWave(p.Signals.Present())
	j.planPrefetch(p, &arguments)
	return j.device.Do(func() error {
		if j.StagedStore {
			if err := arguments.d.Encode(&p.D, warpRows, j.storeColumns()); err != nil {
				return err
			}
		}
		launch := cuda.Launch{
			Blocks: j.blocks(p), ClusterBlocks: j.clusterBlocks(),
			Threads: j.threads(), SharedBytes: j.reservedBytes(options.OneBlockPerSM), Dependent: options.Dependent, Stream: options.Stream,
		}
		if j.GroupMaps {
			return j.launchWithGroupMaps(p, launch, &arguments)
		}
		if arguments.aLowBoxRows != noLowBox {
			if err := j.encode(&arguments.aLow, &p.A.Values, false, int(arguments.aLowBoxRows)); err != nil {
				return err
			}
		}
		if !j.Gathers {
			if err := j.encode(&arguments.a, &p.A.Values, j.AMNMajor, int(arguments.aBoxRows)); err != nil {
				return err
			}
		}
		if err := j.encodeB(&arguments.b, &p.B.Values); err != nil {
			return err
		}
		return j.loaded.Launch(launch, unsafe.Pointer(&arguments))
	})
}
