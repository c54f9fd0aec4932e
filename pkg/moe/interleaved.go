package moe

import (
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// InterleavedActivation is SwiGLU on BF16 rows of 8 gates and 8 ups in turn, times each row's weight.
type InterleavedActivation struct {
	GateUp  Rows
	Out     Rows        // BF16, or FP8 with int32 scales: an exponent for each 32 values
	Weights tensor.View // one for each row
	Ends    tensor.View // each expert's end row; rows after the last are neither read nor written
	Limit   float32     // see gemm.Gating
}

// Run writes Out.
func (a *InterleavedActivation) Run(options *Options) error {
	c, count, width := checkGateUp(&a.GateUp, a.Limit)
	if a.Out.fp8() {
		c.Multiple("the size of a row of "+a.Out.Values.Name, width, scaleBlock)
		c.Shape(&a.Out.Values, tensor.E4M3, count, width)
		c.AlignedRows(&a.Out.Values)
		c.Shape(&a.Out.Scales, tensor.Int32, count, width/scaleBlock)
	} else {
		a.Out.check(&c, count, width)
	}
	experts := a.Ends.Count()
	c.Range("the number of rows", count, 0, MaxSlots)
	c.Range("the number of experts", experts, 1, MaxExperts)
	c.Dense(&a.Ends, tensor.Int32, experts)
	c.Dense(&a.Weights, tensor.Float32, count)
	if c.Err != nil || count == 0 {
		return c.Err
	}
	if device := a.GateUp.Values.Device; device != tensor.CPU {
		return activateInterleaved.launch(device, strips(count, width), 0, options, unsafe.Pointer(&interleavedParams{
			gateUp: paramsOf(&a.GateUp), out: paramsOf(&a.Out), weights: a.Weights.Address(),
			end: a.Ends.Address() + uint64(4*(experts-1)), capacity: int32(count), width: int32(width),
			limit: a.Limit,
		}))
	}
	cpu.Parallel(min(int(tensor.Elements[int32](&a.Ends)[experts-1]), count), a.runRow)
	return nil
}

func (a *InterleavedActivation) runRow(row int) {
	values := make([]float32, a.Out.Values.Size(-1))
	cpu.InterleavedSwigluRow(rowOf[uint16](&a.GateUp.Values, row), values, tensor.Elements[float32](&a.Weights)[row], a.Limit)
	if !a.Out.fp8() {
		cpu.RoundRow(values, rowOf[uint16](&a.Out.Values, row))
		return
	}
	words := make([]uint32, a.Out.Scales.Size(-1))
	cpu.QuantiseMXFP8Row(values, rowOf[byte](&a.Out.Values, row), words)
	for i, word := range words {
		*(*uint32)(a.Out.Scales.At(0, row, i)) = word
	}
}
