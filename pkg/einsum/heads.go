package einsum

import (
	"unsafe"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// SkipHeadMid is an FP8 GEMM whose product has heads of Left + Right columns. In D, each has Gap untouched ones between.
type SkipHeadMid struct {
	Arguments
	Left, Gap, Right int
}

func (s *SkipHeadMid) m() int     { return s.A.Values.Size(-2) }
func (s *SkipHeadMid) n() int     { return s.B.Values.Size(-2) }
func (s *SkipHeadMid) heads() int { return s.n() / (s.Left + s.Right) }

func (s *SkipHeadMid) check() error {
	c := s.checkKinds(2, 2)
	for _, split := range [...]int{s.Left, s.Gap, s.Right} {
		c.Range("an entry of head_splits", split, 0, maxSize)
	}
	a, b := &s.A.Values, &s.B.Values
	if width := s.Left + s.Right; width == 0 || s.n()%width != 0 {
		c.Failf("head_splits is (%d, %d, %d), but its first and last entries must add up to a divisor of the %d rows of %s",
			s.Left, s.Gap, s.Right, s.n(), b.Name)
	}
	if a.Size(-1) != b.Size(-1) {
		c.Failf("%s has shape %s and %s has shape %s, but their last sizes must agree", a.Name, shapeOf(a), b.Name, shapeOf(b))
	}
	if c.Err != nil {
		return c.Err
	}
	c.Shape(&s.D, s.D.DType, s.m(), s.n()+s.heads()*s.Gap)
	if c.Err != nil || s.D.Count() == 0 {
		return c.Err
	}
	c.Multiple("N, the number of rows of b[0],", s.n(), s.vectorElements())
	c.NoOverlap(&s.D)
	if r := s.recipe(); a.Count() > 0 {
		checkScales(&c, &s.A, "mk", 'm', 'k', r[0], r[1])
		checkScales(&c, &s.B, "nk", 'n', 'k', r[2], r[3])
	}
	return c.Err
}

// writesInPlace says whether each side of the heads can be a batched GEMM straight into D.
func (s *SkipHeadMid) writesInPlace() bool {
	for _, input := range [...]*tensor.View{&s.A.Values, &s.A.Scales, &s.B.Values, &s.B.Scales} {
		if input.MayOverlap(&s.D) {
			return false
		}
	}
	scaleRows := s.recipe()[2]
	wholeScales := s.Left%scaleRows == 0 && s.Right%scaleRows == 0
	alignedSides := s.D.HasAlignedRows() && (s.Left|s.Gap|s.Right)%s.vectorElements() == 0
	// An A that the GEMM had to copy would be copied for every head.
	return wholeScales && alignedSides && s.A.Values.Count() > 0 && s.A.Values.HasAlignedRows()
}

func (s *SkipHeadMid) scratchBytes() int {
	if s.writesInPlace() {
		return 0
	}
	return s.m() * s.n() * s.D.DType.Bytes()
}

func (s *SkipHeadMid) plan(scratch unsafe.Pointer) (p plan) {
	if s.D.Count() == 0 {
		return p
	}
	heads, width, inPlace := s.heads(), s.Left+s.Right, s.writesInPlace()
	product := s.D.Matrix(scratch, s.m(), s.n(), s.n())
	if !inPlace {
		p.gemms = []gemm.Problem{{Recipe: s.Recipe, A: s.A, B: s.B, D: product}}
	}
	for _, side := range [...]struct{ first, firstInD, size int }{{0, 0, s.Left}, {s.Left, s.Left + s.Gap, s.Right}} {
		if side.size == 0 {
			continue
		}
		d := cut(s.D, 1, heads, side.firstInD, side.size, width+s.Gap)
		if !inPlace {
			p.after = append(p.after, copying(cut(product, 1, heads, side.first, side.size, width), d))
			continue
		}
		scaleRows := s.recipe()[2]
		p.gemms = append(p.gemms, gemm.Problem{
			Form: gemm.Batched, Recipe: s.Recipe, D: d,
			A: gemm.Operand{Values: repeated(s.A.Values, heads), Scales: repeated(s.A.Scales, heads)},
			B: gemm.Operand{
				Values: cut(s.B.Values, 0, heads, side.first, side.size, width),
				Scales: cut(s.B.Scales, 0, heads, side.first/scaleRows, side.size/scaleRows, width/scaleRows),
			},
		})
	}
	return p
}
