package gemm

// TMA has one row stride for a whole tensor, so each matrix of PackedDepths needs a tensor map of its own. It gets that
// in a launch of its own, or in one that takes several groups' maps.

import (
	"errors"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// maxGroupMaps is as many groups as the scheduler's warp reads at once.
const maxGroupMaps = 32

// parts returns the problems that one launch can take.
func (p *Problem) parts(options *Options) (parts []Problem) {
	if p.A.Values.Count() == 0 {
		return nil
	}
	if p.Form != PackedDepths {
		return []Problem{*p}
	}
	groupMaps := 0
	if options.Tile != nil && isHopper(p.D.Device) {
		groupMaps = options.Tile.GroupMaps
	}
	firstK, step := 0, max(1, groupMaps)
	for group := 0; group < len(p.HostDepths); group += step {
		part := Problem{Recipe: p.Recipe, HostDepths: p.HostDepths[group:min(group+step, len(p.HostDepths))]}
		depth := part.hostDepth()
		if depth == 0 {
			continue
		}
		part.A, part.B = p.A.packedPart(p.m(), firstK, depth), p.B.packedPart(p.n(), firstK, depth)
		if groupMaps > 0 {
			part.Form, part.D = PackedDepths, p.D
			part.D.Data, part.D.Shape[0] = p.D.At(group, 0, 0), len(part.HostDepths)
		} else {
			part.D = p.D.Matrix(p.D.At(group, 0, 0), p.m(), p.n(), p.n())
		}
		part.C = part.D
		parts = append(parts, part)
		firstK += depth
	}
	return parts
}

// packedPart is the operand of the groups that have this range of K. Its values are a true matrix only for one group.
func (o *Operand) packedPart(rows, firstK, depth int) Operand {
	part := *o
	part.Values = o.Values.Matrix(unsafe.Add(o.Values.Data, firstK*rows), rows, depth, depth)
	part.Scales.Data, part.Scales.Shape[1] = o.Scales.At(0, 0, firstK/scaleBlock), depth/scaleBlock
	return part
}

// paramsBytes is the size of the kernel's Params, which asserts that the two agree.
func (k Kernel) paramsBytes() int {
	const mapBytes, mapAlignment, depthBytes = int(unsafe.Sizeof(cuda.TensorMap{})), 64, 4
	return tensor.Align(int(unsafe.Sizeof(params{}))+k.GroupMaps*(2*mapBytes+depthBytes), mapAlignment)
}

func (j gpuJob) launchWithGroupMaps(p *Problem, launch cuda.Launch, common *params) error {
	arguments := struct {
		params
		maps [2*maxGroupMaps + 1]cuda.TensorMap // GroupMaps of A, as many of B, and then the depths
	}{params: *common}
	depths := unsafe.Slice((*int32)(unsafe.Pointer(&arguments.maps[2*j.GroupMaps])), j.GroupMaps)
	firstK := 0
	for group, depth := range p.HostDepths {
		if depth == 0 {
			continue
		}
		a, b := p.A.packedPart(p.m(), firstK, depth), p.B.packedPart(p.n(), firstK, depth)
		err := errors.Join(
			j.encode(&arguments.maps[group], &a.Values, false, int(common.aBoxRows)),
			j.encode(&arguments.maps[j.GroupMaps+group], &b.Values, false, j.Columns))
		if err != nil {
			return err
		}
		depths[group] = int32(depth)
		firstK += depth
	}
	return j.loaded.Launch(launch, unsafe.Pointer(&arguments))
}
