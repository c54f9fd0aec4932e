package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// launch queues the half of a call that sends, the half that receives, or both.
func (g *backend) launch(c *protocol.Call, sends, receives bool) error {
	switch {
	case c.HeedsMask(&g.Config) && !g.crosses(): // across islands the headers show who is alive
		return g.launchWithLivenessCheck(c, sends, receives)
	case c.Operation == protocol.Barrier || c.Operation == protocol.Refusal:
		return g.launchBarrier(c, sends)
	case c.Flow == protocol.Rings:
		return g.launchRings(c, g.routedRings, sends)
	case !c.IsPadded():
		return g.launchPacked(c, sends, receives)
	}
	// A combine whose sums may overwrite its rows must first have sent them all.
	if sends && receives && c.Operation == protocol.Combine && (c.Progress.Present() || c.Out.Values.MayOverlap(&c.In.Values)) {
		if err := g.launchPadded(c, true, false); err != nil {
			return err
		}
		sends = false
	}
	return g.launchPadded(c, sends, receives)
}

func (g *backend) launchShape(c *protocol.Call, blocks int) cuda.Launch {
	return cuda.Launch{
		Blocks: blocks, Threads: blockThreads, SharedBytes: sharedBytes(g.Ranks, c.Shape.Experts),
		Dependent: g.ownsGPU, Stream: c.Stream,
	}
}

// blocksFor follows a call's hint.
func (g *backend) blocksFor(c *protocol.Call) int { return min(cmp.Or(c.SMs, g.blocks), g.blocks) }

func (g *backend) launchBarrier(c *protocol.Call, sends bool) error {
	p := dispatchParams{call: g.callParams(c, sends, true)}
	if c.WaitsForCounts {
		g.reportCounts(&p)
	}
	return (*g.slotKernels(g.TopK == 0))["barrier"].Launch(g.launchShape(c, 1), unsafe.Pointer(&p))
}

func (g *backend) launchPadded(c *protocol.Call, sends, receives bool) error {
	common := g.callParams(c, sends, receives)
	return g.launchSlots(c, &common, g.launchShape(c, g.blocks))
}

func (g *backend) launchSlots(c *protocol.Call, common *callParams, launch cuda.Launch) error {
	kernels := *g.slotKernels(c.IsPadded())
	switch {
	case kernels == nil:
		return errors.New("the buffer has not been prepared for rows of this layout")
	case c.Operation == protocol.Dispatch:
		p := g.dispatchParams(c, common)
		if c.OnlyCounts() && common.receives {
			g.reportCounts(&p)
		}
		return kernels[entriesOf(c.Format).dispatch].Launch(launch, unsafe.Pointer(&p))
	case common.sends && c.Progress.Present():
		return g.sendAsFinished(c, common, launch)
	}
	p := g.combineParams(c, common)
	return kernels["combine"].Launch(launch, unsafe.Pointer(&p))
}

// sendAsFinished leaves most SMs to the GEMM that it waits for.
func (g *backend) sendAsFinished(c *protocol.Call, common *callParams, launch cuda.Launch) error {
	progress := &c.Progress
	tileRows, tiles := progress.Tiles(c.Shape)
	common.admitsNextKernel, launch.Dependent, launch.Blocks = false, false, max(1, min(progress.SMs, g.blocks/2))
	return g.paddedSlots["send_finished"].Launch(launch, unsafe.Pointer(&progressParams{
		combine: g.combineParams(c, common), signals: progress.Signals.Address(),
		tileRows: int32(tileRows), tiles: int32(tiles), finished: int32(progress.Finished), counts: progress.TileRows != 0,
	}))
}

// launchPacked queues the slots' kernel, the rings' or both. Where the host does not know the ranks' numbers of tokens,
// each of the two kernels finds out for itself whether the rows are its to move.
func (g *backend) launchPacked(c *protocol.Call, sends, receives bool) error {
	mostSlotTokens := int(c.Rings.MostSlotTokens)
	mayStream := c.Handle.MostTokens > mostSlotTokens
	streams := c.Shape.Tokens > mostSlotTokens || mayStream && c.Handle.Counted && !c.Repeats && !c.OnlyCounts()

	// The SMs that a call is given send and wait. It then takes all of them for a moment, to copy or sum what has come.
	// The others are for other streams until then, so no later kernel should come early and sit on them.
	common, few := g.callParams(c, sends, receives), g.blocksFor(c)
	completes := receives && !c.OnlyCounts() && !c.Drops && !streams
	hasFirstLaunch := !c.Continues && (!completes || few < g.blocks && !g.crosses())
	onlyStreams := streams && c.Operation == protocol.Combine
	if hasFirstLaunch && !onlyStreams {
		first := common
		first.completes, first.admitsNextKernel = false, common.admitsNextKernel && few == g.blocks
		if err := g.launchSlots(c, &first, g.launchShape(c, few)); err != nil {
			return err
		}
		common.sends, common.continues = false, true
	}
	if completes {
		if err := g.launchSlots(c, &common, g.launchShape(c, g.blocks)); err != nil {
			return err
		}
	}
	if mayStream && receives && !c.OnlyCounts() {
		return g.launchRings(c, g.packedRings, sends)
	}
	return nil
}

// sideWarps is the half of a block that takes the row side. See rings.cuh.
const sideWarps = ringThreads / 32 / 2

// ringBlocks follows the hint as far as every peer still has a warp and all the blocks can be resident.
func (g *backend) ringBlocks(c *protocol.Call) (int, error) {
	ranks := len(g.islands.LocalPeers)
	least := tensor.CeilDiv(ranks, sideWarps)
	if least > g.blocks {
		return 0, fmt.Errorf("the rings need %d SMs for each of %d ranks, but so many share this GPU that each has %d", least, ranks, g.blocks)
	}
	if c.Flow == protocol.Slots {
		return max(g.blocksFor(c), least), nil
	}
	return min(max(c.SMs, least), g.blocks), nil
}

func (g *backend) launchRings(c *protocol.Call, kernels kernels, sends bool) error {
	blocks, err := g.ringBlocks(c)
	if err != nil {
		return err
	}
	// These calls are long and leave most SMs to other streams, so no later kernel should come early and sit on those.
	common, launch := g.callParams(c, sends, true), g.launchShape(c, blocks)
	launch.Threads, launch.Dependent, common.admitsNextKernel = ringThreads, false, false
	common.memories, common.writers = g.table(localPeerMemoriesAt), g.table(localPeersAt)
	common.rank, common.ranks = int32(g.islands.Index()), int32(len(g.islands.LocalPeers))
	c.Rings.PeerWarps = int32(blocks*sideWarps) / common.ranks
	if c.Operation == protocol.Combine {
		p := g.combineParams(c, &common)
		return kernels["ring_combine"].Launch(launch, unsafe.Pointer(&p))
	}
	p, name := g.dispatchParams(c, &common), "ring_dispatch"
	switch {
	case c.Flow == protocol.Slots: // whose kernel has counted the call
		p.call.continues = true
	case c.OnlyCounts():
		name, launch.Blocks = "route", 1
		g.reportCounts(&p)
	case c.Staged.Present():
		name, p.tokens.values, p.tokens.pitch = "ring_forward", c.Staged.Address(), int32(c.Staged.Size(-1))
	}
	return kernels[name].Launch(launch, unsafe.Pointer(&p))
}

func (g *backend) CountDestinations(d *protocol.Destinations, stream cuda.Stream) error {
	kernels, err := routedRings.load(g.device)
	if err != nil {
		return err
	}
	p := layoutParams{
		topkIdx: d.TopKIdx.Address(), inRank: d.InRank.Address(), rankCounts: d.RankCounts.Address(),
		expertCounts: d.ExpertCounts.Address(), islandCounts: d.IslandCounts.Address(),
		faults: addressOf(g.faults), tables: g.table(islandsAt),
		tokens: int32(d.TopKIdx.Size(-2)), topk: int32(d.TopKIdx.Size(-1)), ranks: int32(g.Ranks), experts: int32(d.Experts),
		islands: int32(g.islands.Count()),
	}
	launch := cuda.Launch{Blocks: 1, Threads: ringThreads, SharedBytes: sharedBytes(g.Ranks, d.Experts), Stream: stream}
	return g.device.Do(func() error { return kernels["layout"].Launch(launch, unsafe.Pointer(&p)) })
}
