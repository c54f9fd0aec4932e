package gpu

import (
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
)

// The jobs of messages.cuh.

func (g *packer) slotJob(c *protocol.Call, name string) cuda.Kernel {
	return (*g.slotKernels(c.IsPadded()))[name]
}

func (g *packer) PackTokens(c *protocol.Call) error {
	tokens := c.Messages.Tokens[g.Rank]
	p := stagingParams{dispatch: g.dispatchParams(c, g.sending(c)), memory: staged(c, c.Messages.Rows.SendAt), messageTokens: int32(tokens)}
	p.rowsAt, p.messageBytes = c.Shape.Message(tokens, c.Slots.SlotBytes)
	return g.run(c, g.slotJob(c, c.Format.Kernel("pack")), g.blocksFor(c), unsafe.Pointer(&p))
}

func (g *packer) SendOwnTokens(c *protocol.Call) error {
	p := g.dispatchParams(c, g.sending(c))
	return g.queue(func() { g.sendMessage(c, &p, g.Rank, c.Messages.Rows.SendAt) })
}

func (g *packer) ForwardTokens(c *protocol.Call) error {
	p, at := g.dispatchParams(c, g.sending(c)), c.Messages.Rows.ReceiveAt
	if g.slotIslands.IsDirect {
		p.call.memories = onGPU(g.backend, &g.tables.ownMemoryOnly)
	}
	return g.queue(func() {
		for _, source := range g.slotIslands.ForwardedRanks {
			g.sendMessage(c, &p, source, at)
			at += c.Messages.Rows.Receive[source]
		}
	})
}

// sendMessage points the dispatch at a source's message, and sends that on.
func (g *packer) sendMessage(c *protocol.Call, p *dispatchParams, source, at int) {
	if c.Format == protocol.FP8PackedExponents {
		p.row.format = protocol.FP8PowersOfTwo // the receivers pack the scales
	}
	tokens := c.Messages.Tokens[source]
	rowsAt, _ := c.Shape.Message(tokens, c.Slots.SlotBytes)
	p.call.rank, p.call.tokens = int32(source), int32(tokens)
	p.tokens.topkIdx, p.tokens.values = staged(c, at), staged(c, at+rowsAt)
	g.launchKernel(g.slotJob(c, c.Format.Kernel("forward")), g.jobShape(c, g.blocksFor(c)), unsafe.Pointer(p))
}

func (g *packer) PackWeights(c *protocol.Call) error {
	t := &c.Messages.Weights
	p := stagingParams{combine: g.combineParams(c, g.sending(c)), weights: staged(c, t.SendAt)}
	return g.run(c, g.slotJob(c, "pack_weights"), protocol.Total(t.Send)/(4*c.Shape.Capacity*c.Shape.TopK), unsafe.Pointer(&p))
}

func (g *packer) StagePartials(c *protocol.Call) (done bool, err error) {
	common := g.sending(c)
	common.memories = onGPU(g.backend, &g.tables.forwarderMemories)
	return true, g.queue(func() { g.launchSlots(c, common, g.jobShape(c, g.blocksFor(c))) })
}

func (g *packer) PackPartials(c *protocol.Call) error {
	l := &c.Messages
	p := stagingParams{combine: g.combineParams(c, g.sending(c)), memory: staged(c, l.Rows.SendAt), weights: staged(c, l.Weights.ReceiveAt)}
	for i, source := range g.slotIslands.ForwardedRanks {
		p.starts[i+1] = p.starts[i]
		if l.Rows.Send[source] > 0 {
			p.starts[i+1] += int32(l.Tokens[source])
		}
	}
	return g.run(c, g.slotJob(c, "pack_partials"), g.blocksFor(c), unsafe.Pointer(&p))
}
