package api

import (
	"cmp"
	"fmt"

	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// The flags of a GEMM.
//
//python:export
const (
	quantised = 1 << iota // A and B are pairs of values and scales
	// The caller holds these the other way round.
	transposeAValues
	transposeAScales
	transposeBValues
	transposeBScales
	nvfp4Rows     // A is a dispatch's NVFP4 rows, and so is B unless it is FP8
	zeroGaps      // gemm.Problem.ZeroesGaps
	knownCompact  // gemm.Problem.KnownCompact
	oneBlockPerSM // gemm.Options.OneBlockPerSM
)

// operandArguments open the arguments of every GEMM and einsum.
type operandArguments struct {
	Flags   int
	A       tensor.View
	AScales tensor.View `name:"a[1]" optional:"true"`
	B       tensor.View
	BScales tensor.View `name:"b[1]" optional:"true"`
	// The gemm.Recipe, or None four times for the default.
	ARowsPerScale, AKPerScale, BRowsPerScale, BKPerScale frame.Optional[int] `name:"an entry of the recipe"`
	D                                                    tensor.View
	C                                                    tensor.View `optional:"true"`
}

func (a *operandArguments) has(flag int) bool { return a.Flags&flag != 0 }

// Rename gives the values of a quantised operand their place in its pair.
func (a *operandArguments) Rename(name string) string {
	if a.has(quantised) && (name == "a" || name == "b") {
		return name + "[0]"
	}
	return name
}

// setOperands sets the problem's A, B, C, D and Recipe.
func (a *operandArguments) setOperands(p *gemm.Problem) (err error) {
	p.A.Values, p.B.Values, p.C, p.D = a.A, a.B, a.C, a.D
	if a.has(quantised) {
		p.A.Values.Name, p.B.Values.Name = "a[0]", "b[0]"
		p.A.Scales, p.B.Scales = a.AScales, a.BScales
		p.Recipe, err = a.recipe()
		if err := cmp.Or(frame.Require(&a.AScales, "a[1]"), frame.Require(&a.BScales, "b[1]"), err); err != nil {
			return err
		}
	}
	a.transposeIf(transposeAValues, &p.A.Values)
	a.transposeIf(transposeAScales, &p.A.Scales)
	a.transposeIf(transposeBValues, &p.B.Values)
	a.transposeIf(transposeBScales, &p.B.Scales)
	if !a.has(nvfp4Rows) {
		return nil
	}
	if p.A, err = gemm.NVFP4Operand(&p.A.Values, &p.A.Scales); err == nil && p.B.Values.DType == tensor.Uint8 {
		p.B, err = gemm.NVFP4Operand(&p.B.Values, &p.B.Scales)
	}
	return err
}

func (a *operandArguments) transposeIf(flag int, view *tensor.View) {
	if a.has(flag) && view.Dims >= 2 {
		*view = view.Transposed()
		view.Name += ".mT"
	}
}

func (a *operandArguments) recipe() (recipe gemm.Recipe, err error) {
	if !a.ARowsPerScale.Present {
		return recipe, nil
	}
	for i, entry := range [...]frame.Optional[int]{a.ARowsPerScale, a.AKPerScale, a.BRowsPerScale, a.BKPerScale} {
		if !entry.Present {
			return recipe, frame.WrongType("an entry of the recipe", "None", "int")
		}
		recipe[i] = entry.Value
		if entry.Value < 1 {
			err = fmt.Errorf("an entry of the recipe is %d, but must be positive", entry.Value)
		}
	}
	return recipe, err
}

// gemmSettings are the process-wide settings that GEMMs follow.
type gemmSettings struct {
	NumSMs                      int
	RowMultiple, ColumnMultiple int `name:"a block multiple"`
	PDL, CompileOnly            bool
	Stream                      frame.CurrentStream
}

func (s *gemmSettings) setOptions(o *gemm.Options) {
	o.Limits.SMs, o.Limits.RowMultiple, o.Limits.ColumnMultiple = s.NumSMs, s.RowMultiple, s.ColumnMultiple
	o.Dependent, o.CompileOnly, o.Stream = s.PDL, s.CompileOnly, cuda.Stream(s.Stream)
}

// workspaceUnless is None if a call is done, and otherwise the bytes of workspace that it asks for.
func workspaceUnless(done bool, workspaceBytes int, err error) (frame.Optional[int], error) {
	return frame.Optional[int]{Value: workspaceBytes, Present: !done}, err
}
