package gemm

import (
	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// TakesRaggedK says whether a device's KGroupedPsum GEMMs take RaggedK: groups of any Alignment, whose gaps are never
// read. Their operands must be BF16 and MN-major.
func TakesRaggedK(device tensor.Device) bool { return isHopper(device) }

func (p *Problem) checkRaggedK(c *tensor.Check) {
	areMNMajor := p.A.Values.Stride(-2) == 1 && p.B.Values.Stride(-2) == 1
	if p.Form != KGroupedPsum || p.fp8() || !areMNMajor || !TakesRaggedK(p.D.Device) {
		c.Failf("RaggedK is set, but only a prefix sum along K of MN-major BF16 operands takes it, on Hopper")
	}
}

// encodeRagged describes an MN-major operand as a stack of overlapping matrices: matrix k is the block that starts at k.
// A box that starts n rows before a matrix then has n rows of zeros, and leaves out the block's last n.
func (k Kernel) encodeRagged(m *cuda.TensorMap, v *tensor.View) error {
	blocks := *v
	blocks.Dims, blocks.Shape = 3, [tensor.MaxDims]int{v.Size(-1), k.blockK(), v.Size(-2)}
	blocks.Strides = [tensor.MaxDims]int{v.Stride(-1), v.Stride(-1), 1}
	return m.Encode(&blocks, k.blockK(), k.blockK())
}
