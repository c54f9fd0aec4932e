package einsum

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// batchSum is one GEMM whose K is all the batches side by side. A small d has few tiles, so that K is cut into parts,
// whose products are added afterwards.
const batchSum = "bmk,bnk->mn"

// The parts follow from the shapes alone, so that the bits do not depend on the SMs in use.
const (
	wantedTiles = 128
	tileSide    = 128
	leastPartK  = 1024 // for a part's loads to outweigh its output
	partUnit    = 64
)

// sumLayout is the scratch: a's rows, b's rows and the parts' products. Rows end in zeros, up to a whole part.
type sumLayout struct {
	parts, partK                   int
	bOffset, partialsOffset, bytes int
}

func (e *Einsum) summedK() int { return e.A.Values.Size(-3) * e.A.Values.Size(-1) }

func (e *Einsum) sumLayout() (l sumLayout) {
	m, n, kSize := e.D.Size(-2), e.D.Size(-1), e.summedK()
	parts := max(1, min(wantedTiles/(tensor.CeilDiv(m, tileSide)*tensor.CeilDiv(n, tileSide)), kSize/leastPartK))
	l.partK = tensor.Align(tensor.CeilDiv(kSize, parts), partUnit)
	l.parts = tensor.CeilDiv(kSize, l.partK)
	rowBytes := l.parts * l.partK * tensor.BFloat16.Bytes()
	l.bOffset, l.partialsOffset = m*rowBytes, (m+n)*rowBytes
	l.bytes = l.partialsOffset + l.parts*m*n*tensor.Float32.Bytes()
	return l
}

func (e *Einsum) planSum(scratch unsafe.Pointer) (p plan) {
	l, kSize := e.sumLayout(), e.summedK()
	pitch := l.parts * l.partK
	sideBySide := func(v tensor.View, offset int) gemm.Operand {
		rows, k := v.Matrix(unsafe.Add(scratch, offset), v.Size(-2), pitch, pitch), v.Size(-1)
		p.before = append(p.before, copying(v, cut(rows, 1, v.Size(-3), 0, k, k)))
		if kSize < pitch {
			p.before = append(p.before, zeroing(cut(rows, 1, 1, kSize, pitch-kSize, 0)))
		}
		return gemm.Operand{Values: cut(rows, 1, l.parts, 0, l.partK, l.partK)}
	}
	a, b := sideBySide(e.A.Values, 0), sideBySide(e.B.Values, l.bOffset)

	m, n := e.D.Size(-2), e.D.Size(-1)
	all := e.D.Matrix(unsafe.Add(scratch, l.partialsOffset), l.parts*m, n, n)
	all.DType = tensor.Float32
	partials := cut(all, 0, l.parts, 0, m, m)
	p.gemms = []gemm.Problem{{Form: gemm.Batched, A: a, B: b, D: partials}}
	d, accumulates := e.D, e.C.Present()
	p.after = append(e.copyingC(), func(stream cuda.Stream) error { return addPartials(&partials, &d, accumulates, stream) })
	return p
}
