// Package einsum turns einsums, and the GEMM that leaves a gap in each head, into GEMMs on views of their arguments.
// It checks those arguments first, so that errors show the shapes that the caller knows.
package einsum

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// Call is a public function and its arguments.
type Call interface {
	check() error
	scratchBytes() int
	// plan takes that many bytes on the arguments' device.
	plan(scratch unsafe.Pointer) plan
}

type step func(cuda.Stream) error

// plan is some GEMMs, and what comes around them. If there are several, none accumulates, so any may run twice.
type plan struct {
	before []step
	gemms  []gemm.Problem
	after  []step
}

// scratchAlignment starts each temporary on a line of L2.
const scratchAlignment = 128

// TryRun is Run if that is only launches of GEMMs. If not, it says how much workspace to offer Run.
func TryRun(call Call, options *gemm.Options) (done bool, workspaceBytes int, err error) {
	if err := call.check(); err != nil {
		return true, 0, err
	}
	if bytes := call.scratchBytes(); bytes > 0 {
		return false, bytes, nil
	}
	p := call.plan(nil)
	done = len(p.before)+len(p.after) == 0
	for i := 0; i < len(p.gemms) && done && err == nil; i++ {
		done, workspaceBytes, err = gemm.TryRun(&p.gemms[i], options)
	}
	return done, workspaceBytes, err
}

// Run makes the call, unless it needs more workspace than the options have. Then it says how much to offer next.
func Run(call Call, options gemm.Options) (done bool, workspaceBytes int, err error) {
	if err := call.check(); err != nil {
		return true, 0, err
	}
	workspace, scratchBytes := &options.Workspace, tensor.Align(call.scratchBytes(), scratchAlignment)
	offered := workspace.Count() * workspace.DType.Bytes()
	if offered < call.scratchBytes() {
		return false, scratchBytes, nil
	}
	p := call.plan(workspace.Data)
	spare := max(0, offered-scratchBytes)
	*workspace = workspace.Matrix(unsafe.Add(workspace.Data, offered-spare), 1, spare, spare)

	// The GEMMs are checked and compiled before the first write.
	dry := options
	dry.CompileOnly = true
	for i := range p.gemms {
		_, copyBytes, err := gemm.TryRun(&p.gemms[i], &dry)
		if err == nil && copyBytes > spare {
			return false, scratchBytes + copyBytes, nil
		}
		if err == nil {
			err = gemm.Run(&p.gemms[i], &dry)
		}
		if err != nil {
			return true, 0, err
		}
	}
	if options.CompileOnly {
		return true, 0, nil
	}
	return true, 0, p.run(&options)
}

func (p *plan) run(options *gemm.Options) error {
	err := runSteps(p.before, options.Stream)
	for i := 0; i < len(p.gemms) && err == nil; i++ {
		err = gemm.Run(&p.gemms[i], options)
	}
	if err != nil {
		return err
	}
	return runSteps(p.after, options.Stream)
}

func runSteps(steps []step, stream cuda.Stream) (err error) {
	for i := 0; i < len(steps) && err == nil; i++ {
		err = steps[i](stream)
	}
	return err
}
