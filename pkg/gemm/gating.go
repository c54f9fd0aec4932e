package gemm

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// Gating makes a problem D = Swiglu(A * G^T, A * U^T), where each matrix of B has G's rows and U's. From FP8
// operands D is FP8 too. Rows of padding are left as they were.
type Gating struct {
	On           bool
	Swiglu       Swiglu
	Interleaving Interleaving
	Scales       tensor.View // of an FP8 D, for each 128 values of a row
	RoundsScales bool        // up to powers of two
}

// CanGateInterleavedOrFP4 says whether a device's gated GEMMs can take weights that are interleaved, or MXFP4.
func CanGateInterleavedOrFP4(device tensor.Device) bool {
	return device == tensor.CPU || isHopper(device)
}

// pairsGates says that a tile has the gates and the ups of its output, and not each of them in turn.
func (k Kernel) pairsGates() bool { return k.Gated && k.SplitsColumns }

// unit is the part of D that one cluster takes at a time.
func (k Kernel) unit() (rows, columns int) {
	rows, columns = k.Tile.unit()
	if k.pairsGates() {
		columns /= 2
	}
	return rows, columns
}

// ungated is the plain GEMM that has a gated one's work.
func (k Kernel) ungated(w Workload) Workload {
	switch {
	case k.pairsGates():
		w.N *= 2
	case k.Gated:
		w.K *= 2
	}
	return w
}

func (p *Problem) gatedOutput() tensor.DType {
	if p.fp8() {
		return tensor.E4M3
	}
	return tensor.BFloat16
}

func (p *Problem) checkGating(c *tensor.Check) {
	if p.C.Present() || p.Form != Masked && p.Form != Contiguous && p.Form != Psum {
		c.Failf("a gated GEMM must be masked or contiguous, and have no c")
	}
	c.Range("the number of rows of each matrix of b", p.B.Values.Size(-2), 0, maxSize)
	p.Gating.Swiglu.Check(c)
	if (p.Gating.Interleaving != NotInterleaved || p.B.fp4()) && !CanGateInterleavedOrFP4(p.D.Device) {
		c.Failf("%s is on %v, but a gated GEMM takes interleaved or FP4 weights only on Hopper and the CPU", p.B.Values.Name, p.D.Device)
	}
	if !p.fp8() {
		c.Multiple("the number of rows of each matrix of b", p.B.Values.Size(-2), tensor.VectorBytes)
		return
	}
	if p.recipe() != BlockRecipe && !p.hasMXFP4Weights() {
		c.Failf("b[1] has dtype %v, but must have dtype float32", p.B.Scales.DType)
	}
	c.Multiple("the number of rows of each matrix of b", p.B.Values.Size(-2), 2*scaleBlock)
	scales, shape := &p.Gating.Scales, [3]int{p.groups(), p.m(), p.n() / scaleBlock}
	c.Shape(scales, tensor.Float32, shape[3-p.D.Dims:]...)
	c.NoOverlap(scales)
	for _, other := range []*tensor.View{&p.A.Values, &p.A.Scales, &p.B.Values, &p.B.Scales, &p.Layout, &p.D} {
		if c.Err == nil && scales.MayOverlap(other) {
			c.Failf("%s at address %#x overlaps %s, but must lie apart from it", scales.Name, scales.Address(), other.Name)
		}
	}
}

// computeGatedTile is the twin of gating.cuh.
func (p *Problem) computeGatedTile(tile span, column, columns int) {
	var halves [2][cpu.TileRows][cpu.TileColumns]uint16
	for i := range halves {
		b := p.onCPU(&p.B, tile, i*p.n()+column, i*p.n()+column)
		if p.Gating.Interleaving != NotInterleaved {
			b = p.interleavedOnCPU(tile, i, column, columns)
		}
		p.multiplyTile(tile, b, columns, cpu.Output{Data: unsafe.Pointer(&halves[i]), RowStride: cpu.TileColumns})
	}
	form := p.Gating.Swiglu.Form()
	for i := range tile.rows {
		values, target := halves[0][i][:columns], p.D.At(tile.group, tile.firstRow+i, column)
		cpu.SwigluRow(values, halves[1][i][:], values, form)
		if p.fp8() {
			scale := p.Gating.Scales.At(tile.group, tile.firstRow+i, column/scaleBlock)
			cpu.QuantiseRow(values, unsafe.Slice((*byte)(target), columns), unsafe.Slice((*float32)(scale), 1), p.Gating.RoundsScales)
		} else {
			copy(unsafe.Slice((*uint16)(target), columns), values)
		}
	}
}
