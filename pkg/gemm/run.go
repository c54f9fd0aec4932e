package gemm

import (
	"fmt"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/restride"
	"moego/pkg/tensor"
)

// Options affect speed and order, never the result.
type Options struct {
	Stream    cuda.Stream
	Limits    Limits
	Dependent bool // overlap the set-up with the previous kernel
	// OneBlockPerSM limits the grid. Blocks that start early, beside a kernel that fills most SMs, would
	// otherwise crowd onto the few that are free.
	OneBlockPerSM bool
	CompileOnly   bool        // check the problem and prepare its kernel, but compute nothing
	Tile          *Tile       // overrides the planner
	Workspace     tensor.View // bytes on the problem's device, as many as TryRun asks for
}

// TryRun is Run if that is only a launch. Where Run would compile, copy or compute it does nothing, and says how much
// workspace Run will need.
func TryRun(p *Problem, options *Options) (done bool, workspaceBytes int, err error) {
	if err := p.check(); err != nil || p.D.Count() == 0 {
		return true, 0, err
	}
	workspaceBytes = p.WorkspaceBytes()
	if workspaceBytes > 0 || p.D.Device == tensor.CPU || p.needsStartValues() || p.Form == PackedKGrouped {
		return false, workspaceBytes, nil
	}
	job, ready, err := prepareOnGPU(p, options, false)
	if err != nil || !ready || options.CompileOnly {
		return ready, 0, err
	}
	return true, 0, job.launch(p, options)
}

// WorkspaceBytes is what Run needs for a valid problem. A tensor that has no memory yet is taken to be aligned, and to lie
// apart from the others.
func (p *Problem) WorkspaceBytes() int {
	if p.D.Count() == 0 {
		return 0
	}
	return p.copyBytes(&p.A) + p.copyBytes(&p.B)
}

// Run computes the problem. On a GPU it only queues the work, after compiling a kernel if need be.
func Run(problem *Problem, options *Options) error {
	if err := problem.check(); err != nil || problem.D.Count() == 0 {
		return err
	}
	p := *problem
	if err := p.moveToWorkspace(&options.Workspace); err != nil {
		return err
	}

	// Everything that can fail, but for the entries of a layout, comes before the first write.
	steps, err := p.prepareParts(options, problem.copiesFirst())
	if err != nil || options.CompileOnly {
		return err
	}
	for _, pair := range [][2]*Operand{{&problem.A, &p.A}, {&problem.B, &p.B}} {
		move := restride.Copy
		if pair[0].pairsRows() {
			move = transposeNibbles
		}
		if pair[0].Values.Data != pair[1].Values.Data {
			if err := move(pair[0].Values, pair[1].Values, options.Stream); err != nil {
				return err
			}
		}
	}
	err = p.writeStartValues(options.Stream)
	for i := 0; i < len(steps) && err == nil; i++ {
		err = steps[i]()
	}
	return err
}

// copiesFirst says that restride copies an operand or C before the kernel runs.
func (p *Problem) copiesFirst() bool {
	isCopied := func(o *Operand) bool { return p.copyBytes(o) > 0 && !o.pairsRows() }
	return isCopied(&p.A) || isCopied(&p.B) || p.C.Present() && p.C.Data != p.D.Data
}

func (p *Problem) prepareParts(options *Options, copies bool) (steps []func() error, err error) {
	if copies {
		wait := restride.StartLoading(p.D.Device)
		defer wait()
	}
	for _, part := range p.parts() {
		step, err := prepare(part, *options)
		if err != nil {
			return nil, err
		}
		steps = append(steps, step)
	}
	return steps, nil
}

func prepare(p Problem, options Options) (step func() error, err error) {
	if p.D.Device == tensor.CPU {
		// A bad layout leaves the same output as on a GPU, but is reported by the call itself.
		spans, layoutErr := p.spans()
		if options.CompileOnly {
			return nil, layoutErr
		}
		return func() error { p.computeOnCPU(spans); p.signalOnCPU(spans); return layoutErr }, nil
	}
	job, _, err := prepareOnGPU(&p, &options, true)
	return func() error { return job.launch(&p, &options) }, err
}

// staysMNMajor says whether an operand is MN-major and a kernel can take it that way round. Hopper transposes BF16 on
// its way to the tensor cores, as long as tiles start at whole multiples of their size.
func (p *Problem) staysMNMajor(o *Operand) bool {
	return o.Values.Stride(-2) == 1 && !p.fp8() && (o == &p.B || p.Form.hasWholeRows()) && isHopper(p.D.Device) &&
		p.Gating.Interleaving == NotInterleaved
}

// isHopper is a variable for the sake of tests that have no GPU.
var isHopper = func(device tensor.Device) bool {
	if device == tensor.CPU {
		return false
	}
	gpu, err := cuda.Get(int(device))
	return err == nil && gpu.Arch == jit.Hopper
}

// lines is the operand, transposed if need be so that its rows are what the kernel wants contiguous.
func (p *Problem) lines(o *Operand) tensor.View {
	if p.staysMNMajor(o) {
		return o.Values.Transposed()
	}
	v := o.Values
	if o.pairsRows() {
		v.Shape[v.Dims-2], v.Shape[v.Dims-1] = o.rows(), o.kSize()/2
	}
	return v
}

// copyBytes is the room for a copy of an operand that the kernels cannot read where it is, or else 0.
func (p *Problem) copyBytes(o *Operand) int {
	if p.Form == PackedKGrouped {
		return 0
	}
	// One that overlaps D could be overwritten before it has been read.
	v := p.lines(o)
	hasOddStrides := o.pairsRows() || o == &p.B && p.Gating.Interleaving != NotInterleaved && BundlesPerGroup(&v) == 0
	if (o.Values.HasAlignedRows() || v.HasAlignedRows()) && !hasOddStrides && v.Stride(-2)*v.DType.Bytes() <= maxPitch && !v.MayOverlap(&p.D) {
		return 0
	}
	// An expanded operand can be of any size. The cap, which no allocator grants, keeps the product from wrapping.
	pitch := tensor.Align(v.Size(-1)*v.DType.Bytes(), tensor.VectorBytes)
	return min(v.Size(-3)*v.Size(-2), (1<<61)/pitch) * pitch
}

// moveToWorkspace points the operands that need a copy at the place that it will have.
func (p *Problem) moveToWorkspace(workspace *tensor.View) error {
	used := 0
	for _, o := range []*Operand{&p.A, &p.B} {
		bytes := p.copyBytes(o)
		if bytes == 0 {
			continue
		}
		v := p.lines(o)
		if !workspace.Present() || workspace.Device != v.Device || workspace.Count()*workspace.DType.Bytes() < used+bytes {
			return fmt.Errorf("%s must be copied, which needs a workspace of %d bytes on %v", v.Name, used+bytes, v.Device)
		}
		pitch := tensor.Align(v.Size(-1), tensor.VectorBytes/v.DType.Bytes())
		copy(v.Strides[:], []int{pitch * v.Size(-2), pitch, 1}[3-v.Dims:])
		v.Data = unsafe.Add(workspace.Data, used)
		if p.staysMNMajor(o) {
			v = v.Transposed()
		}
		o.Values, used = v, used+bytes
	}
	return nil
}

// accumulates says whether kernels add to D. An empty group along K gets no tile, so most kernels start from zeros.
func (p *Problem) accumulates() bool {
	return p.C.Present() || p.Form.groupsAlongK() && !p.zeroesEmptyGroups()
}

func (p *Problem) zeroesEmptyGroups() bool {
	return p.Form != PackedKGrouped && isHopper(p.D.Device) && p.suitsHopperKernel()
}

func (p *Problem) needsStartValues() bool {
	return p.A.Values.Count() == 0 || p.accumulates() && p.C.Data != p.D.Data
}

func (p *Problem) writeStartValues(stream cuda.Stream) error {
	switch {
	case !p.needsStartValues() || p.C.Data == p.D.Data:
		return nil
	case p.hasBias():
		rows := p.C
		rows.Shape[0], rows.Strides[0] = p.m(), 0
		return restride.Copy(rows, p.D, stream)
	case p.C.Present():
		return restride.Copy(p.C, p.D, stream)
	}
	// D is one matrix or is contiguous, so its rows are evenly spaced.
	return restride.Zero(p.D.Matrix(p.D.Data, p.D.Size(-3)*p.m(), p.n(), max(p.n(), p.D.Stride(-2))), stream)
}
