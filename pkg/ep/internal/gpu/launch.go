package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// launch queues the half of a call that sends, the half that receives, or both.
func (g *backend) launch(c *protocol.Call, sends, receives bool) {
	switch {
	case c.HeedsMask(&g.Config) && !g.crosses(): // across islands the headers show who is alive
		g.launchWithLivenessCheck(c, sends, receives)
	case c.Operation == protocol.Barrier || c.Operation == protocol.Refusal:
		g.launchBarrier(c, sends)
	case c.Flow == protocol.Rings:
		g.launchRings(c, g.routedRings, sends)
	case !c.IsPadded():
		g.launchPacked(c, sends, receives)
	case sends && receives && c.Operation == protocol.Combine && (c.Progress.Present() || c.Out.Values.MayOverlap(&c.In.Values)):
		g.launchPadded(c, true, false) // the sums may overwrite the rows, so all those must have been sent first
		g.launchPadded(c, false, true)
	default:
		g.launchPadded(c, sends, receives)
	}
}

func (g *backend) launchShape(c *protocol.Call, blocks int) cuda.Launch {
	return cuda.Launch{
		Blocks: blocks, Threads: blockThreads, SharedBytes: sharedBytes(g.Ranks, c.Shape.Experts),
		Dependent: g.ownsGPU, Stream: c.Stream,
	}
}

// blocksFor follows a call's hint.
func (g *backend) blocksFor(c *protocol.Call) int { return min(cmp.Or(c.SMs, g.blocks), g.blocks) }

func (g *backend) launchBarrier(c *protocol.Call, sends bool) {
	p := dispatchParams{call: g.callParams(c, sends, true)}
	if c.WaitsForCounts {
		g.reportCounts(&p)
	}
	g.launchKernel((*g.slotKernels(!g.IsElastic()))["barrier"], g.launchShape(c, 1), unsafe.Pointer(&p))
}

func (g *backend) launchPadded(c *protocol.Call, sends, receives bool) {
	common := g.callParams(c, sends, receives)
	g.launchSlots(c, &common, g.launchShape(c, g.blocks))
}

func (g *backend) launchSlots(c *protocol.Call, common *callParams, launch cuda.Launch) {
	kernels := *g.slotKernels(c.IsPadded())
	switch {
	case kernels == nil:
		g.err = errors.New("the buffer has not been prepared for rows of this layout")
	case c.Operation == protocol.Dispatch:
		p := g.dispatchParams(c, common)
		if c.OnlyCounts() && common.receives {
			g.reportCounts(&p)
		}
		g.launchKernel(kernels[c.Format.Kernel("dispatch")], launch, unsafe.Pointer(&p))
	case common.sends && c.Progress.Present():
		g.sendAsFinished(c, common, launch)
	default:
		p := g.combineParams(c, common)
		g.launchKernel(kernels["combine"], launch, unsafe.Pointer(&p))
	}
}

// sendAsFinished leaves most SMs to the GEMM that it waits for.
func (g *backend) sendAsFinished(c *protocol.Call, common *callParams, launch cuda.Launch) {
	progress := &c.Progress
	tileRows, tiles := progress.Tiles(c.Shape)
	common.admitsNextKernel, launch.Dependent, launch.Blocks = false, false, max(1, min(progress.SMs, g.blocks/2))
	g.launchKernel(g.paddedSlots["send_finished"], launch, unsafe.Pointer(&progressParams{
		combine: g.combineParams(c, common), signals: progress.Signals.Address(),
		tileRows: int32(tileRows), tiles: int32(tiles), finished: int32(progress.Finished), counts: progress.TileRows != 0,
	}))
}

// launchPacked queues the slots' kernel, the rings' or both. Where the host does not know the ranks' numbers of tokens,
// each of the two kernels finds out for itself whether the rows are its to move.
func (g *backend) launchPacked(c *protocol.Call, sends, receives bool) {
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
		g.launchSlots(c, &first, g.launchShape(c, few))
		common.sends, common.continues = false, true
	}
	if completes {
		g.launchSlots(c, &common, g.launchShape(c, g.blocks))
	}
	if mayStream && receives && !c.OnlyCounts() {
		g.launchRings(c, g.packedRings, sends)
	}
}

// SideWarps is the half of a block that takes the row side. See rings.cuh.
const SideWarps = ringThreads / 32 / 2

// launchRings follows the call's hint as far as every peer still has a warp and all the blocks can be resident.
func (g *backend) launchRings(c *protocol.Call, kernels jit.Kernels, sends bool) {
	ranks := len(g.islands.LocalPeers)
	least := tensor.CeilDiv(ranks, SideWarps)
	if least > g.blocks {
		g.err = fmt.Errorf("the rings need %d SMs for each of %d ranks, but so many share this GPU that each has %d", least, ranks, g.blocks)
	}
	blocks := max(min(c.SMs, g.blocks), least)
	if c.Flow == protocol.Slots {
		blocks = max(g.blocksFor(c), least)
	} else if c.Round != nil { // they wait for peers, who may wait for a transfer that must find room beside them
		blocks = max(min(blocks, g.blocks-g.TransferSMs), least)
	}
	// These calls are long and leave most SMs to other streams, so no later kernel should come early and sit on those.
	common, launch := g.callParams(c, sends, true), g.launchShape(c, blocks)
	launch.Threads, launch.Dependent, common.admitsNextKernel = ringThreads, false, false
	common.memories, common.writers = onGPU(g, &g.tables.localPeerMemories), onGPU(g, &g.tables.islands.localPeers)
	common.rank, common.ranks = int32(g.islands.Index()), int32(ranks)
	c.Rings.PeerWarps = int32(blocks*SideWarps) / common.ranks
	if c.Operation == protocol.Combine {
		p := g.combineParams(c, &common)
		g.launchKernel(kernels["ring_combine"], launch, unsafe.Pointer(&p))
		return
	}
	p, name := g.dispatchParams(c, &common), "ring_dispatch"
	switch {
	case c.Flow == protocol.Slots: // whose kernel has counted the call
		p.call.continues = true
	case c.OnlyCounts():
		name, launch.Blocks = "route", 1
		g.reportCounts(&p)
	case c.Round != nil:
		name, p.tokens.values, p.tokens.pitch = "ring_forward", staged(c, c.Compacted.ForwardedAt), int32(c.CompactedSlotBytes())
	}
	g.launchKernel(kernels[name], launch, unsafe.Pointer(&p))
}

func (g *backend) CountDestinations(d *protocol.Destinations, stream cuda.Stream) error {
	kernels, err := routedRings.load(g.device)
	if err != nil {
		return err
	}
	p := destinationsParams{
		topkIdx: d.TopKIdx.Address(), inRank: d.InRank.Address(), rankCounts: d.RankCounts.Address(),
		expertCounts: d.ExpertCounts.Address(), islandCounts: d.IslandCounts.Address(),
		faults: addressOf(g.Faults()), islands: onGPU(g, &g.tables.islands),
		tokens: int32(d.TopKIdx.Size(-2)), topk: int32(d.TopKIdx.Size(-1)), ranks: int32(g.Ranks), experts: int32(d.Experts),
	}
	launch := cuda.Launch{Blocks: g.Ranks, Threads: ringThreads, SharedBytes: sharedBytes(g.Ranks, d.Experts), Stream: stream}
	if g.crosses() {
		launch.Blocks += g.islands.Count()
	}
	return g.device.Do(func() error { return kernels["count_destinations"].Launch(launch, unsafe.Pointer(&p)) })
}
