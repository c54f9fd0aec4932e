package gemm

// TMA has one row stride for a whole tensor, so each matrix of PackedKGrouped needs a tensor map of its own. A launch on
// Hopper takes several groups' maps. Elsewhere each group is a dense problem.

import (
	"errors"
	"unsafe"

	"moego/pkg/cuda"
)

// groupsPerLaunch is as many as fit in 4 KB of parameters, the most that every driver allows. More are no faster.
const groupsPerLaunch = 12

// parts returns the problems that one launch can take.
func (p *Problem) parts() (parts []Problem) {
	if p.A.Values.Count() == 0 {
		return nil
	}
	if p.Form != PackedKGrouped {
		return []Problem{*p}
	}
	hasGroupMaps := isHopper(p.D.Device) && !p.isNarrow()
	firstK, step := 0, 1
	if hasGroupMaps {
		step = groupsPerLaunch
	}
	for group := 0; group < len(p.HostKSizes); group += step {
		part := Problem{Recipe: p.Recipe, HostKSizes: p.HostKSizes[group:min(group+step, len(p.HostKSizes))]}
		kSize := part.hostKSize()
		if kSize == 0 {
			continue
		}
		part.A, part.B = p.A.packedPart(p.m(), firstK, kSize), p.B.packedPart(p.n(), firstK, kSize)
		if hasGroupMaps {
			part.Form, part.D = PackedKGrouped, p.D
			part.D.Data, part.D.Shape[0] = p.D.At(group, 0, 0), len(part.HostKSizes)
		} else {
			part.D = p.D.Matrix(p.D.At(group, 0, 0), p.m(), p.n(), p.n())
		}
		part.C = part.D
		parts = append(parts, part)
		firstK += kSize
	}
	return parts
}

// packedPart is the operand of the groups that have this range of K. Its values are a true matrix only for one group.
func (o *Operand) packedPart(rows, firstK, kSize int) Operand {
	part := *o
	part.Values = o.Values.Matrix(unsafe.Add(o.Values.Data, firstK*rows), rows, kSize, kSize)
	part.Scales.Data, part.Scales.Shape[1] = o.Scales.At(0, 0, firstK/scaleBlock), kSize/scaleBlock
	return part
}

func (f Format) groupMaps() int {
	if f.GroupMaps {
		return groupsPerLaunch
	}
	return 0
}

// groupMapsParams takes the place of params.
type groupMapsParams struct {
	params
	aOfGroup, bOfGroup [groupsPerLaunch]cuda.TensorMap
	kSizes             [groupsPerLaunch]int32
	_                  [16]byte // to the alignment of the tensor maps
}

func (j gpuJob) launchWithGroupMaps(p *Problem, launch cuda.Launch, common *params) error {
	arguments := groupMapsParams{params: *common}
	firstK := 0
	for group, kSize := range p.HostKSizes {
		if kSize == 0 {
			continue
		}
		a, b := p.A.packedPart(p.m(), firstK, kSize), p.B.packedPart(p.n(), firstK, kSize)
		err := errors.Join(
			j.encode(&arguments.aOfGroup[group], &a.Values, false, int(common.aBoxRows)),
			j.encode(&arguments.bOfGroup[group], &b.Values, false, j.Columns))
		if err != nil {
			return err
		}
		arguments.kSizes[group] = int32(kSize)
		firstK += kSize
	}
	return j.loaded.Launch(launch, unsafe.Pointer(&arguments))
}
