package einsum

import (
	"fmt"
	"strings"
	"unsafe"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// expression has the letters of each tensor, and those letters in the order of a batched GEMM: group, M, N and K.
type expression struct {
	a, b, d                string
	gemmsA, gemmsB, gemmsD string
}

var expressions = map[string]expression{
	"bhr,hdr->bhd": {"bhr", "hdr", "bhd", "hbr", "hdr", "hbd"},
	"bhd,hdr->bhr": {"bhd", "hdr", "bhr", "hbd", "hrd", "hbr"},
	"bhd,bhr->hdr": {"bhd", "bhr", "hdr", "hdb", "hrb", "hdr"},
	batchSum:       {a: "bmk", b: "bnk", d: "mn"},
}

// Einsum is D = C + einsum(Expression, A, B).
type Einsum struct {
	Arguments
	Expression string
}

func (e *Einsum) check() error {
	x, known := expressions[e.Expression]
	if !known || e.fp8() && e.Expression == batchSum {
		return fmt.Errorf("expr is %q, but must be 'bhr,hdr->bhd', 'bhd,hdr->bhr', 'bhd,bhr->hdr' or, in BF16, '%s'", e.Expression, batchSum)
	}
	c := e.checkKinds(len(x.a), len(x.d))
	if c.Err != nil {
		return c.Err
	}
	e.checkSizes(&c, x)
	if c.Err != nil || e.D.Count() == 0 {
		return c.Err
	}
	e.checkOutput(&c)
	if r := e.recipe(); e.fp8() && e.A.Values.Count() > 0 {
		checkScales(&c, &e.A, x.a, x.gemmsA[1], x.gemmsA[2], r[0], r[1])
		checkScales(&c, &e.B, x.b, x.gemmsB[1], x.gemmsB[2], r[2], r[3])
	}
	if e.Expression == batchSum {
		c.Range("the product of the first and last sizes of a", e.summedK(), 0, maxSize)
	}
	return c.Err
}

func (e *Einsum) checkSizes(c *tensor.Check, x expression) {
	a, b := &e.A.Values, &e.B.Values
	for i := range len(x.b) {
		if j := strings.IndexByte(x.a, x.b[i]); j >= 0 && a.Shape[j] != b.Shape[i] {
			c.Failf("%s has shape %s and %s has shape %s, but in '%s' they must agree on the size of '%c'",
				a.Name, shapeOf(a), b.Name, shapeOf(b), e.Expression, x.b[i])
		}
	}
	var shape [3]int
	for i := range len(x.d) {
		if j := strings.IndexByte(x.a, x.d[i]); j >= 0 {
			shape[i] = a.Shape[j]
		} else {
			shape[i] = b.Shape[strings.IndexByte(x.b, x.d[i])]
		}
	}
	c.Shape(&e.D, e.D.DType, shape[:len(x.d)]...)
}

func (e *Einsum) scratchBytes() int {
	if e.Expression != batchSum || e.D.Count() == 0 || e.A.Values.Count() == 0 {
		return 0
	}
	return e.sumLayout().bytes
}

func (e *Einsum) plan(scratch unsafe.Pointer) plan {
	switch {
	case e.D.Count() == 0:
		return plan{}
	case e.A.Values.Count() == 0 && e.C.Present():
		return plan{after: e.copyingC()}
	case e.A.Values.Count() == 0:
		return plan{after: []step{zeroing(e.heads(e.D))}}
	case e.Expression == batchSum:
		return e.planSum(scratch)
	}
	x := expressions[e.Expression]
	return plan{gemms: []gemm.Problem{{
		Form: gemm.Batched, Recipe: e.Recipe, C: e.heads(e.C), D: e.heads(e.D),
		A: gemm.Operand{Values: permuted(e.A.Values, x.a, x.gemmsA), Scales: permuted(e.A.Scales, x.a, x.gemmsA)},
		B: gemm.Operand{Values: permuted(e.B.Values, x.b, x.gemmsB), Scales: permuted(e.B.Scales, x.b, x.gemmsB)},
	}}}
}

// heads views c or d as a matrix for each head, if the expression has heads.
func (e *Einsum) heads(output tensor.View) tensor.View {
	x := expressions[e.Expression]
	return permuted(output, x.d, x.gemmsD)
}

func (e *Einsum) copyingC() []step {
	if !e.C.Present() || e.C.Data == e.D.Data {
		return nil
	}
	return []step{copying(e.C, e.D)}
}
