package internode

import (
	"fmt"

	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// The rows of a call through the rings. compacted.cuh describes what they are sent as.

// stageCompacted sizes the transfers from the headers.
func (r *Backend) stageCompacted(c *protocol.Call) error {
	c.Compacted = protocol.CompactedOf(c, r.islands, r.agreedHeaders)
	forwarded, localPeers := c.Compacted.Forwarded, len(r.islands.LocalPeers)
	r.askForStaging(&c.Staging, c.Compacted.Bytes)
	if c.Continues {
		c.Handle.Forwarded = tensor.Describe("forwarded", r.config.Device, tensor.Int32, forwarded, localPeers)
		r.request.Tensors = append(r.request.Tensors, &c.Handle.Forwarded)
	}
	if forwarded > protocol.MaxTokens || c.Handle.Forwarded.Count() != forwarded*localPeers {
		return fmt.Errorf("this rank has %d tokens to forward, but may have at most %d, and as many as its handle has", forwarded, protocol.MaxTokens)
	}
	return nil
}

// rounds has the steps that stream each round's rows. Meanwhile the side stream transfers those of the next round if ahead
// is 1, or of the previous one if it is -1. Nothing is launched between a transfer and the rings: if their streams
// share a hardware queue, it would hold the rings up until the transfer had ended.
func rounds(ahead int) (steps []step) {
	for round := range protocol.MaxRounds {
		streams := func(r *Backend, c *protocol.Call) bool { return r.movesRows && round < len(c.Compacted.Rounds) }
		needsNumbers := func(r *Backend, c *protocol.Call) bool { return streams(r, c) && c.Continues }
		transfers := func(r *Backend, c *protocol.Call) bool {
			return streams(r, c) && round+ahead >= 0 && round+ahead < len(c.Compacted.Rounds)
		}
		steps = append(steps,
			doIf(needsNumbers, func(r *Backend, c *protocol.Call) error { return r.NumberForLocalPeers(partOf(c, round)) }),
			doIf(transfers, enterSideStream), doIf(transfers, startWatch),
			doIf(transfers, func(r *Backend, c *protocol.Call) error {
				r.askForTransfer(c.Compacted.Rounds[round+ahead].Transfer, nil)
				return nil
			}),
			doIf(streams, func(r *Backend, c *protocol.Call) error { return r.startRound(partOf(c, round), transfers(r, c)) }),
			doIf(transfers, func(r *Backend, c *protocol.Call) error {
				r.UseSideStream(true)
				return endWatch(r, c)
			}),
			step{run: (*Backend).awaitRound, waits: always, applies: streams})
	}
	return steps
}

// partOf is the call as this island's ranks make it, for the tokens that they forward in one round.
func partOf(c *protocol.Call, round int) *protocol.Call {
	part, l := *c, &c.Compacted
	part.Continues, part.Round, part.Biases = true, &l.Rounds[round], [2]tensor.View{}
	part.Handle.Positions, part.Shape.Tokens = c.Handle.Forwarded, part.Round.EndToken
	if c.Operation == protocol.Combine && l.Forwarded > 0 {
		sums, slotBytes := &part.Out, c.CompactedSlotBytes()
		part.Handle.Positions.Data = c.Staging.At(0, 0, l.PositionsAt)
		sums.Values = sums.Values.Matrix(c.Staging.At(0, 0, l.ForwardedAt), l.Forwarded, c.Shape.Hidden, slotBytes/2)
		if c.ReturnsWeights() {
			sums.TopKWeights = sums.TopKWeights.Matrix(c.Staging.At(0, 0, l.ForwardedAt+c.Row.ValueBytes), l.Forwarded, c.Shape.TopK, slotBytes/4)
		}
	}
	return &part
}

// startRound shares the call's SMs with a transfer. If that would leave the rings under half, they follow it instead.
func (r *Backend) startRound(part *protocol.Call, hasTransfer bool) error {
	r.leaveSideStream()
	if hasTransfer && part.SMs >= 2*r.config.TransferSMs {
		part.SMs -= r.config.TransferSMs
	} else if hasTransfer {
		if err := r.AwaitOtherStream(); err != nil {
			return err
		}
	}
	received, err := r.Packer.Start(part)
	r.onIsland = nil
	if !received {
		r.onIsland = part
	}
	return err
}

func (r *Backend) awaitRound(*protocol.Call) (bool, error) {
	if r.onIsland == nil {
		return true, nil
	}
	return r.Packer.Finish(r.onIsland)
}
