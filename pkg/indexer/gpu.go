package indexer

import (
	"math/bits"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The fields of the structs in kernels/indexer/work.cuh and prepare.cu.
type (
	params struct {
		keyMap                              cuda.TensorMap
		rows                                rows
		q                                   uint64 `cuda:"const u8*"`
		qScales                             uint64 `cuda:"const u32*"`
		weights, keys, keyScales            uint64 `cuda:"const u8*"`
		table                               uint64 `cuda:"const int*"`
		schedule                            uint64 `cuda:"const Position*"`
		logits                              uint64 `cuda:"u8*"`
		weightPitch, pageStride             int
		tableRequestStride, tablePageStride int
		logitPitch                          int
		badStart, badEnd, tooWide           uint64 `cuda:"u64*"`
		badPage, stalled                    uint64 `cuda:"u64*"`
		pages, pageShift, shares            int32
		partShift                           int32 // each share is cut into 2^partShift parts, one for a block
		requestsPerShare                    int32 // when the schedule has no work
		bf16Weights, alignedPages           bool
		_                                   [18]byte // to the alignment of the tensor map
	}

	prepareParams struct {
		rows       rows
		schedule   uint64 `cuda:"Position*"` // null if there is none to write
		logits     uint64 `cuda:"u8*"`
		pitch      int
		shares     int32
		bf16Logits bool
	}
)

// maxParts keeps a count of spans times a number of parts within 32 bits.
const maxParts = 512

type kernelKey struct {
	device int
	kernel kernel
}

var (
	loadedKernels   jit.Memo[kernelKey, []cuda.Kernel]
	loadedPreparers jit.Memo[int, []cuda.Kernel]
)

func (o Options) smsOf(gpu cuda.Properties) int {
	if o.SMs <= 0 {
		return gpu.SMs
	}
	return min(o.SMs, gpu.SMs)
}

// openGPU reports a fault that an earlier kernel has left.
func openGPU(on tensor.Device) (*cuda.Device, *fault.Record, error) {
	device, err := cuda.Get(int(on))
	if err != nil {
		return nil, nil, err
	}
	faults, err := fault.RecordOf(device)
	if err != nil {
		return nil, nil, err
	}
	return device, faults, faults.Take()
}

func loadPreparer(device *cuda.Device) ([]cuda.Kernel, error) {
	return loadedPreparers.Get(device.Ordinal, func() ([]cuda.Kernel, error) {
		return prepareProgram().Load(device, 0, "moego_schedule_and_clean_logits")
	})
}

// prepare writes the schedule, if it is given one, and has some blocks clean the logits.
func prepare(device *cuda.Device, arguments *prepareParams, cleaners int, options Options) error {
	blocks := cleaners
	if arguments.schedule != 0 {
		blocks++
	}
	kernels, err := loadPreparer(device)
	if err != nil || blocks == 0 {
		return err
	}
	launch := cuda.Launch{Blocks: blocks, Threads: prepareThreads, Dependent: options.Dependent, Stream: options.Stream}
	return device.Do(func() error { return kernels[0].Launch(launch, unsafe.Pointer(arguments)) })
}

func scheduleOnGPU(r *rows, positions *tensor.View, options Options) error {
	device, _, err := openGPU(positions.Device)
	if err != nil {
		return err
	}
	return prepare(device, &prepareParams{rows: *r, schedule: positions.Address(), shares: int32(sharesOf(positions))}, 0, options)
}

func (p *Problem) params(k kernel, faults *fault.Record, sms int) params {
	keys, scales := p.pages()
	shares := sharesOf(&p.Schedule)
	arguments := params{
		rows: p.rows(k.groupTokens()), q: p.Q.Address(), qScales: p.QScales.Address(),
		weights: p.Weights.Address(), weightPitch: p.Weights.Stride(-2) * p.Weights.DType.Bytes(), bf16Weights: p.Weights.DType == tensor.BFloat16,
		keys: keys.Address(), keyScales: uint64(uintptr(scales)),
		schedule: p.Schedule.Address(), shares: int32(shares),
		logits: p.Logits.Address(), logitPitch: p.Logits.Stride(-2) * p.Logits.DType.Bytes(),
		badStart: faults.Address(badStart), badEnd: faults.Address(badEnd), tooWide: faults.Address(tooWide),
		badPage: faults.Address(badPage), stalled: faults.Address(stalled),
	}
	arguments.requestsPerShare = int32(tensor.CeilDiv(int(arguments.rows.requests), shares))
	if p.paged() {
		arguments.table, arguments.tableRequestStride, arguments.tablePageStride = p.Table.Address(), p.Table.Stride(-2), p.Table.Stride(-1)
		arguments.pages, arguments.pageShift = int32(keys.Size(-3)), int32(bits.TrailingZeros(uint(keys.Size(-2))))
		arguments.pageStride, arguments.alignedPages = keys.Stride(-3), keys.HasAlignedRows()
		arguments.badEnd = faults.Address(badLength)
		// A schedule made for fewer SMs has its shares cut up, to use the others too.
		arguments.partShift = int32(bits.Len(uint(min(max(sms/shares, 1), maxParts))) - 1)
	}
	return arguments
}

func (p *Problem) runOnGPU(options Options, mayCompile bool) (done bool, err error) {
	device, faults, err := openGPU(p.Q.Device)
	if err != nil {
		return true, err
	}
	k, sms := p.kernelFor(device.Arch), options.smsOf(device.Properties)
	key := kernelKey{device.Ordinal, k}
	_, loaded := loadedKernels.Peek(key)
	if _, canPrepare := loadedPreparers.Peek(device.Ordinal); !mayCompile && (!loaded || !canPrepare) {
		return false, nil
	}
	_, sharedBytes := k.ring(device.Properties)
	kernels, err := loadedKernels.Get(key, func() ([]cuda.Kernel, error) {
		// A first call needs both programs, so they compile side by side.
		wait := jit.Beside(func() { _, _ = loadPreparer(device) })
		defer wait()
		return k.program(device.Properties).Load(device, sharedBytes, k.name())
	})
	if err != nil {
		return true, err
	}

	writesSchedule := !p.paged() && !p.adoptHint(device.Properties, options)
	arguments := p.params(k, faults, sms)
	before := prepareParams{rows: arguments.rows, logits: arguments.logits, pitch: arguments.logitPitch, bf16Logits: p.BF16Logits}
	if writesSchedule {
		before.schedule, before.shares = arguments.schedule, arguments.shares
	}
	cleaners := 0
	if p.Cleans {
		cleaners = min(p.rowCount(), cleanersPerSM*sms-1) // which leaves a place for the block that schedules
	}
	if err := prepare(device, &before, cleaners, options); err != nil {
		return true, err
	}
	return true, device.Do(func() error {
		if keys, _ := p.pages(); k.hopper {
			boxRows := spanKeys
			if p.paged() {
				boxRows = keys.Size(-2)
			}
			if err := arguments.keyMap.Encode(&keys, boxRows, k.dim); err != nil {
				return err
			}
		}
		return kernels[0].Launch(cuda.Launch{
			Blocks: int(arguments.shares << arguments.partShift), Threads: k.threads(), SharedBytes: sharedBytes,
			Dependent: options.Dependent, Stream: options.Stream,
		}, unsafe.Pointer(&arguments))
	})
}
