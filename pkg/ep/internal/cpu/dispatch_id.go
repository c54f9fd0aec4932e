package cpu

import (
	"cmp"
	"slices"

	"moego/pkg/ep/internal/protocol"
)

// dispatch_id.cuh has the twins of these functions.

func (h *Backend) maskGeneration() uint32 { return h.mask.Unmaskings%protocol.MaskGenerations + 1 }

func (h *Backend) generation() uint64 {
	return cmp.Or(h.stateOf(h.Rank).Generation, h.faults.LastGeneration.Load()+1)
}

func (h *Backend) dispatchIDToStore(c *protocol.Call) int32 {
	generation := h.generation()
	h.stateOf(h.Rank).Generation = generation
	h.faults.LastGeneration.Store(generation)
	stored := uint32(generation)<<protocol.GenerationShift | uint32((h.number+uint64(c.Nonce))%protocol.InvalidDispatchID)
	if h.heedsMask && slices.Contains(h.mask.Masked[:], 1) {
		stored |= h.maskGeneration() << protocol.MaskGenerationShift
	}
	return int32(stored)
}

func (h *Backend) dispatchIDToPost(stored int32) int32 {
	predatesReset := (uint32(stored)^uint32(h.generation())<<protocol.GenerationShift)>>protocol.GenerationShift != 0
	maskGeneration := uint32(stored) >> protocol.MaskGenerationShift & protocol.MaskGenerations
	if predatesReset || maskGeneration != 0 && maskGeneration != h.maskGeneration() {
		return protocol.InvalidDispatchID
	}
	return int32(uint16(stored))
}
