package cpu

import (
	kernels "moego/kernels/cpu"
	"moego/pkg/ep/internal/protocol"
)

// packToken writes a token's values, scales and any weights to a slot, as formats.cuh describes it.
func packToken(c *protocol.Call, token int, slot []byte) {
	in, scales := &c.In, slot[c.Row.ValueBytes:]
	switch {
	case c.Format == protocol.Plain:
		copy(slot, rowOf[byte](&in.Values, token, c.Row.ValueBytes))
		for word := range c.Row.ScaleWords {
			reinterpret[int32](scales)[word] = *(*int32)(in.Scales.At(0, token, word))
		}
	case c.Format.IsNVFP4():
		globalScale := *(*float32)(c.GlobalScale.Data)
		kernels.QuantiseNVFP4Row(rowOf[uint16](&in.Values, token, c.Shape.Hidden), slot, scales, globalScale, c.Format == protocol.NVFP4Exponents)
	default:
		kernels.QuantiseRow(rowOf[uint16](&in.Values, token, c.Shape.Hidden), slot, reinterpret[float32](scales), c.Format != protocol.FP8)
	}
	copy(wordsAfterScales(c, slot), rowOf[int32](&in.TopKWeights, token, c.Shape.TopK))
}

// wordsAfterScales start with the weights.
func wordsAfterScales(c *protocol.Call, slot []byte) []int32 {
	return reinterpret[int32](slot[c.Row.WeightsAt():])
}

// placeRow copies a slot's values and scales to the outputs. Only padded rows have a matrix for each expert.
func placeRow(c *protocol.Call, slot []byte, matrix, row int) {
	copy(rowOf[byte](&c.Out.Values, matrix*c.Room+row, c.Row.ValueBytes), slot)
	scales := reinterpret[uint32](slot[c.Row.ValueBytes:])[:c.Row.ScaleWords]
	for word, scale := range scales {
		switch {
		case c.Format.IsNVFP4():
			reinterpret[uint32](c.NVFP4Layout().ScaleWord(&c.Out.Scales, matrix, row, word))[0] = scale
		case c.Format != protocol.FP8PackedExponents:
			*(*uint32)(c.Out.Scales.At(matrix, row, word)) = scale
		case word%4 == 0:
			*(*uint32)(c.Out.Scales.At(matrix, row, word/4)) = scale >> 23
		default:
			*(*uint32)(c.Out.Scales.At(matrix, row, word/4)) |= scale >> 23 << (8 * (word % 4))
		}
	}
}
