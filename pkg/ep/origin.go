package ep

import (
	"cmp"
	"slices"
)

// A handle's origin says which dispatch it comes from. origin.cuh lays it out, and has the twins of the functions.
const (
	// voidOrigin is announced for a handle that cannot be used. Peers whose own handle is good would otherwise wait for
	// rows that this rank does not have.
	voidOrigin = 0xFFFF

	eraShift        = 16
	generationShift = 25
	eras            = 1<<(generationShift-eraShift) - 1
)

func (m *mask) era() uint32 { return m.unmaskings%eras + 1 }

func (h *cpuBackend) generation() uint64 {
	return cmp.Or(h.stateOf(h.Rank).generation, h.record.lastGeneration.Load()+1)
}

func (h *cpuBackend) originToStore(number uint64) int32 {
	generation := h.generation()
	h.stateOf(h.Rank).generation = generation
	h.record.lastGeneration.Store(generation)
	stored := uint32(generation)<<generationShift | uint32(number%voidOrigin)
	if h.heedsMask && slices.Contains(h.mask.masked[:], 1) {
		stored |= h.mask.era() << eraShift
	}
	return int32(stored)
}

func (h *cpuBackend) originToAnnounce(stored int32) int32 {
	predatesReset := (uint32(stored)^uint32(h.generation())<<generationShift)>>generationShift != 0
	era := uint32(stored) >> eraShift & eras
	if predatesReset || era != 0 && era != h.mask.era() {
		return voidOrigin
	}
	return int32(uint16(stored))
}
