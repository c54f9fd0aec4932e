package cpu

import (
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// packer's transfers end before its next job starts, and their deadline is the caller's.
type packer struct {
	*Backend
	headers   protocol.Headers
	forwarded bool // whether the forwarded ranks' signatures have been posted in this call
	watch     protocol.Watch
}

// Packer shares this backend's memory and faults.
func (h *Backend) Packer() protocol.Packer { return &packer{Backend: h} }

func (h *packer) Join(memory *tensor.View, _ cuda.Stream) {
	h.headers = protocol.Headers{Words: tensor.Elements[int32](memory), Ranks: h.Ranks}
}

func (h *packer) Begin(c *protocol.Call) error {
	if !c.Continues {
		h.prepare(c)
		h.forwarded = false
	}
	return nil
}

func (h *packer) UseSideStream(bool)      {}
func (h *packer) AwaitOtherStream() error { return nil }
func (h *packer) Watch() *protocol.Watch  { return &h.watch }

func (h *packer) EndTransfer(rank int, _ cuda.Stream) error {
	h.watch.TransferIDs[rank].Store(0)
	return nil
}

// setTransferID and leaveOut have their twins in headers.cuh.
func (h *packer) setTransferID(transfersNext, uneven bool) {
	transferID := uint64(time.Now().UnixNano())&^protocol.UnevenBit | 1
	if uneven {
		transferID |= protocol.UnevenBit
	}
	if !transfersNext {
		transferID = 0
	}
	for communicator := range h.Communicators() {
		h.watch.TransferIDs[communicator].Store(transferID)
	}
}

func (h *packer) leaveOut(missing func(rank int) bool) {
	for rank := range h.Ranks {
		if missing(rank) && h.heedsMask {
			h.mask.Masked[rank] = 1
		} else if missing(rank) {
			h.giveUpOn(rank, protocol.NoHeader)
		}
	}
}

func (h *packer) WatchTransfer(c *protocol.Call, starts bool) error {
	h.setTransferID(starts, c.Rings.Depth > 0)
	h.leaveOut(h.watch.IsDropped)
	return nil
}

func (h *packer) AwaitHeaders(*protocol.Call) (seen bool, err error) {
	copy(h.watch.Headers[:], h.headers.Words)
	h.watch.CallNumber.Store(h.number)
	return true, nil
}

func (h *packer) Abort() {
	for rank := range h.Ranks {
		if h.headers.From(rank)[protocol.StampWord] == protocol.Absent {
			h.faults.WaitStatuses[rank].CompareAndSwap(uint64(protocol.KeepWaiting), uint64(protocol.NoHeader))
		}
	}
}

// stampNumber is the twin of stamp_number in headers.cuh.
func (h *packer) stampNumber(rank int) int32 {
	if h.Shrinks && !h.islands.IsLocalPeer(rank) {
		return 0
	}
	return int32(uint16(h.number))
}

func (h *packer) WriteHeaders(c *protocol.Call) error {
	h.holding = time.Time{}
	h.setTransferID(true, false)
	clear(h.headers.Words)
	for rank := range h.Ranks {
		header := h.headers.To(rank)
		header[copy(header, h.sent[:])] = protocol.Checked | h.stampNumber(rank)<<protocol.StampNumberShift
		if c.FitsTokens {
			header[protocol.StampWord] += protocol.FitsTokens
		}
		if h.masks(rank) {
			header[protocol.StampWord] += protocol.Excludes
		}
		if sent := tensor.Elements[int32](&c.Handle.Sent); sent != nil {
			header[protocol.RowsWord], header[protocol.IslandRowsWord] = sent[rank], sent[h.Ranks+h.islands.Of[rank]]
		}
		if c.ExpertCounts.Present() {
			copy(header[protocol.ExpertsWord:], expertCountsFor(c, rank))
		}
	}
	return nil
}

func (h *packer) ReadHeaders(c *protocol.Call) error {
	h.setTransferID(false, false)
	h.leaveOut(func(rank int) bool {
		stamp := &h.headers.From(rank)[protocol.StampWord]
		if h.watch.IsDropped(rank) || *stamp>>protocol.StampNumberShift != h.stampNumber(rank) {
			*stamp = protocol.Absent
		}
		return *stamp == protocol.Absent || h.heedsMask && *stamp&protocol.Excludes != 0
	})
	if c.HasFixedSize() || h.broken() {
		return nil // a signature means that the rows are complete, so Finish posts it
	}
	h.postForwardedSignatures()
	h.countCall()
	for rank, rows := 0, int32(0); c.ExpertCounts.Present() && rank < h.Ranks; rank++ {
		rows += h.headers.From(rank)[protocol.RowsWord]
		h.recordRouted(c, rank, rows)
	}
	return nil
}

func (h *packer) postForwardedSignatures() {
	h.forwarded = true
	if !h.slotIslands.IsDirect {
		for _, forwardedRank := range h.islands.ForwardedRanks {
			h.postSignature(forwardedRank, protocol.Signature(h.headers.From(forwardedRank)))
		}
		return
	}
	for sender := range h.Ranks { // a local peer may have died since it sent its header
		for field, value := range h.headers.From(sender)[:protocol.SignatureFields] {
			h.post(h.delivered(sender, 0), sender*protocol.SignatureFields+field, int(value))
		}
	}
}

func (h *packer) Finish(c *protocol.Call) (received bool, err error) {
	if !h.forwarded {
		h.postForwardedSignatures()
	}
	return h.Backend.Finish(c)
}

// staged is the call's staging from an offset on.
func staged(c *protocol.Call, at int) []byte { return tensor.Elements[byte](&c.Staging)[at:] }
