package gemm

import (
	"fmt"
	"math"

	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

type kernelKey struct {
	device int
	kernel Kernel
}

var loadedKernels jit.Memo[kernelKey, cuda.Kernel]

// gpuJob is a problem's kernel, ready to launch.
type gpuJob struct {
	Kernel
	device *cuda.Device
	loaded cuda.Kernel
	faults *fault.Record
	sms    int
}

// Load gets the kernel of a valid problem on a GPU ready. It drops a failure, which the problem's run meets again.
func Load(p *Problem, limits Limits) {
	if p.D.Count() > 0 && p.WorkspaceBytes() == 0 {
		_, _, _ = loadOnGPU(p, &Options{Limits: limits}, true)
	}
}

// prepareOnGPU plans, loads, and takes any fault of an earlier call. It is not ready if that would take a compile that
// it may not make.
func prepareOnGPU(p *Problem, options *Options, mayCompile bool) (job gpuJob, ready bool, err error) {
	if job, ready, err = loadOnGPU(p, options, mayCompile); !ready || err != nil {
		return job, ready, err
	}
	if job.faults, err = fault.RecordOf(job.device); err != nil {
		return job, true, err
	}
	if job.units(p) > math.MaxInt32/2 {
		return job, true, fmt.Errorf("d has %d elements, which is more than one GEMM can write", p.D.Count())
	}
	return job, true, job.faults.Take()
}

func loadOnGPU(p *Problem, options *Options, mayCompile bool) (job gpuJob, ready bool, err error) {
	device, err := cuda.Get(int(p.D.Device))
	if err != nil {
		return job, true, err
	}
	w, rows := p.workload(device.Properties, options.Limits)
	kernel := plan(w, rows)
	if options.Tile != nil {
		var legal bool
		kernel, legal = KernelFor(*options.Tile, w)
		if !legal {
			return job, true, fmt.Errorf("tile %+v does not fit %+v", *options.Tile, w)
		}
	}
	job = gpuJob{Kernel: kernel, device: device, sms: w.Limits.SMs}
	key := kernelKey{device.Ordinal, kernel}
	job.loaded, ready = loadedKernels.Peek(key)
	if !ready && mayCompile {
		job.loaded, err = loadedKernels.Get(key, job.load)
	}
	return job, ready || mayCompile, err
}

func (j gpuJob) load() (cuda.Kernel, error) {
	name, bytes := "moego_gemm_hopper", j.reservedBytes(true)
	if j.Portable {
		name, bytes = "moego_gemm_portable", j.sharedBytes()
	}
	kernels, err := j.Program().Load(j.device, bytes, name)
	if err != nil {
		return cuda.Kernel{}, err
	}
	return kernels[0], nil
}

// units is the most that the problem can have.
func (j gpuJob) units(p *Problem) int {
	unitRows, unitColumns := j.unit()
	rowUnits := p.D.Size(-3) * tensor.CeilDiv(p.m(), unitRows)
	if p.Form == Contiguous || p.Form == Psum || p.Form == Offsets {
		rowUnits += p.groups()
	}
	return rowUnits * tensor.CeilDiv(p.n(), unitColumns)
}

func (j gpuJob) launch(p *Problem, options *Options) error {
	if j.Portable {
		return j.launchPortable(p, options)
	}
	return j.launchOnHopper(p, options)
}
