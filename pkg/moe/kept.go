package moe

import (
	"unsafe"

	"moego/pkg/tensor"
)

// KeptAlignment is that of an expert's first row in what a forward pass keeps.
//
//python:export
const KeptAlignment = rowAlignment

// describeKept is what a Forward keeps for its Backward, as bytes. Each packed row has the results of the first GEMM, and
// then those of the second if the experts have an Output step. Rows of padding hold anything.
func describeKept(e *Experts, device tensor.Device, slots int) tensor.View {
	width := e.gateUpRows()
	if e.Form.hasOutputStep() {
		width += e.hidden()
	}
	return tensor.Describe("kept", device, tensor.Uint8, packedCapacity(slots, e.count(), KeptAlignment), 2*width)
}

// checkKept follows any dispatch, since that decides the number of rows.
func (b *Backward) checkKept() error {
	if !b.Kept.Present() {
		return nil
	}
	c, needed := tensor.CheckOn(b.Gradient.Device, "the gradient"), describeKept(&b.Experts, b.Gradient.Device, b.mostSlots())
	c.Dense(&b.Kept, needed.DType, needed.Shape[:needed.Dims]...)
	c.AlignedRows(&b.Kept)
	return c.Err
}

// keptParts are BF16 matrices, or absent.
type keptParts struct{ gateUp, results tensor.View }

func partsOf(kept *tensor.View, e *Experts) (parts keptParts) {
	if !kept.Present() {
		return parts
	}
	values := *kept
	values.DType = tensor.BFloat16
	rows, pitch := kept.Size(-2), kept.Size(-1)/2
	parts.gateUp = values.Matrix(kept.Data, rows, e.gateUpRows(), pitch)
	if e.Form.hasOutputStep() {
		parts.results = values.Matrix(nil, rows, e.hidden(), pitch)
		if kept.Data != nil {
			parts.results.Data = unsafe.Add(kept.Data, 2*e.gateUpRows())
		}
	}
	return parts
}

// KeptRows are one GEMM's results, where a forward pass has left them. A backward step reads them in place of the rows
// that it writes, which may be packed otherwise.
type KeptRows struct{ Values, Positions tensor.View }

// or returns rows that a step is to rewrite in place, if none are kept.
func (k KeptRows) or(rows *Rows, positions *tensor.View) KeptRows {
	if k.Values.Present() {
		return k
	}
	return KeptRows{rows.Values, *positions}
}

// keptParams has the fields of KeptRows in kernels/moe/kept.cuh.
type keptParams struct {
	rows      rowsParams `cuda:"Rows"`
	positions uint64     `cuda:"const int*"`
}

func (k KeptRows) params() keptParams {
	return keptParams{rows: paramsOf(&Rows{Values: k.Values}), positions: k.Positions.Address()}
}

// copyTo fills a slot's row on the CPU, whose kernels work in place.
func (k KeptRows) copyTo(row []uint16, slot int) []uint16 {
	if k.Values.Present() {
		copy(row, rowOf[uint16](&k.Values, int(tensor.Elements[int32](&k.Positions)[slot])))
	}
	return row
}
