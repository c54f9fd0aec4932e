package ep

import (
	"cmp"
	"slices"
)

// A handle's dispatch id says which dispatch it comes from. dispatch_id.cuh lays it out, and has the twins of the
// functions.
const (
	// invalidDispatchID is posted for a handle that cannot be used. Peers whose own handle is good would otherwise wait
	// for rows that this rank does not have.
	invalidDispatchID = 0xFFFF

	maskGenerationShift = 16
	generationShift     = 25
	maskGenerations     = 1<<(generationShift-maskGenerationShift) - 1
)

func (m *mask) maskGeneration() uint32 { return m.unmaskings%maskGenerations + 1 }

func (h *cpuBackend) generation() uint64 {
	return cmp.Or(h.stateOf(h.Rank).generation, h.record.lastGeneration.Load()+1)
}

func (h *cpuBackend) dispatchIDToStore(number uint64) int32 {
	generation := h.generation()
	h.stateOf(h.Rank).generation = generation
	h.record.lastGeneration.Store(generation)
	stored := uint32(generation)<<generationShift | uint32(number%invalidDispatchID)
	if h.heedsMask && slices.Contains(h.mask.masked[:], 1) {
		stored |= h.mask.maskGeneration() << maskGenerationShift
	}
	return int32(stored)
}

func (h *cpuBackend) dispatchIDToPost(stored int32) int32 {
	predatesReset := (uint32(stored)^uint32(h.generation())<<generationShift)>>generationShift != 0
	maskGeneration := uint32(stored) >> maskGenerationShift & maskGenerations
	if predatesReset || maskGeneration != 0 && maskGeneration != h.mask.maskGeneration() {
		return invalidDispatchID
	}
	return int32(uint16(stored))
}
