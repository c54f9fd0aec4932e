package gpu

import (
	"unsafe"

	"moego/pkg/ep/internal/protocol"
)

// The jobs of compacted.cuh.

// compactedParams gives a job some places in place of the call's ranks: islands, or local peers.
func (g *packer) compactedParams(c *protocol.Call, places int) *stagingParams {
	common := g.sending(c)
	common.ranks = int32(places)
	p := &stagingParams{
		dispatch: g.dispatchParams(c, common), combine: g.combineParams(c, common),
		memory: c.Staging.Address(), slotBytes: c.CompactedSlotBytes(),
	}
	for island, start := range c.Compacted.IslandStarts {
		p.starts[island] = int32(start)
	}
	return p
}

func (g *packer) NumberForIslands(c *protocol.Call) error {
	islands := g.islands.Count()
	return g.run(c, g.headerJobs["number_for_islands"], g.Ranks+islands, unsafe.Pointer(g.compactedParams(c, islands)))
}

func (g *packer) NumberForLocalPeers(c *protocol.Call) error {
	peers := len(g.islands.LocalPeers)
	p := g.compactedParams(c, peers)
	p.memory = staged(c, c.Compacted.ForwardedAt)
	return g.run(c, g.headerJobs["number_for_local_peers"], peers, unsafe.Pointer(p))
}

func (g *packer) RenumberForCombine(c *protocol.Call) error {
	peers, l := len(g.islands.LocalPeers), &c.Compacted
	p := g.compactedParams(c, peers)
	p.dispatchedPositions, p.ownTokens = c.Handle.Forwarded.Address(), int32(l.OwnTokens)
	p.combine.handle.Positions, p.combine.call.tokens = staged(c, l.PositionsAt), int32(l.Forwarded)
	return g.run(c, g.headerJobs["renumber_for_combine"], peers, unsafe.Pointer(p))
}

func (g *packer) CompactTokens(c *protocol.Call) error { return g.runOnRows(c, "compact_tokens") }
func (g *packer) SumCompacted(c *protocol.Call) error  { return g.runOnRows(c, "sum_compacted") }

// runOnRows takes as many SMs as the rings do, each with twice the blocks.
func (g *packer) runOnRows(c *protocol.Call, job string) error {
	return g.run(c, g.headerJobs[job], min(max(1, 2*c.SMs), g.blocks), unsafe.Pointer(g.compactedParams(c, g.islands.Count())))
}
