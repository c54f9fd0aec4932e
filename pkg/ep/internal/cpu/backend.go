// Package cpu runs the exchange's calls in their plainest form: a rank writes everything and then posts its signature,
// so it needs no flags. Go's atomics are sequentially consistent, which orders the rows before the signature.
package cpu

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// Backend is a protocol.Device.
type Backend struct {
	protocol.Config
	islands, slotIslands *protocol.Islands
	areas                protocol.Areas
	memory               *peer.HostMemory
	faults               protocol.Faults
	mask                 protocol.Mask

	// Of the current call.
	number    uint64
	sent      protocol.Signature
	heedsMask bool
	holding   time.Time // since when a combine has waited for its rows; zero once it has sent
	waiting   time.Time // since when; zero before the first try to receive
	streaming bool      // the sequences are for rows or counts, and no longer for the signatures
	sequences []sequence

	totals     []int32
	mostTokens int
	tagsAgree  bool
}

// New allocates a rank's memory.
func New(config protocol.Config, islands *protocol.Islands, areas protocol.Areas, bytes int) (protocol.Device, error) {
	memory, err := peer.NewHostMemory(bytes)
	if err != nil {
		return nil, err
	}
	return &Backend{Config: config, islands: islands, slotIslands: islands.ForSlots(&config), areas: areas, memory: memory}, nil
}

// Offer lets the local peers map this rank's memory.
func (h *Backend) Offer() peer.Offer { return h.memory.Offer }

// Attach maps the local peers' memory.
func (h *Backend) Attach(offers []peer.Offer) error { return h.memory.Attach(h.Rank, offers) }

// Faults is what the calls have found wrong.
func (h *Backend) Faults() *protocol.Faults { return &h.faults }

// Address is the start of this rank's memory.
func (h *Backend) Address() uint64 { return uint64(uintptr(unsafe.Pointer(h.stateOf(h.Rank)))) }

// Trace is empty, since only kernels are traced.
func (h *Backend) Trace() protocol.Memory { return protocol.Memory{} }

// PreparePacked has no kernels to load.
func (h *Backend) PreparePacked() error { return nil }

// CaptureOf is 0, since the CPU has no graphs.
func (h *Backend) CaptureOf(cuda.Stream) (uint64, error) { return 0, nil }

// OrderAfterLastCall has nothing to order, since the CPU queues no work.
func (h *Backend) OrderAfterLastCall(cuda.Stream) error { return nil }

// IsIdle always holds, for the same reason.
func (h *Backend) IsIdle(cuda.Stream) (bool, error) { return true, nil }

// Synchronize likewise has nothing to wait for.
func (h *Backend) Synchronize() error { return nil }

// Close unmaps this rank's memory and its peers'.
func (h *Backend) Close() error { return h.memory.Close() }

// Counts never waits, since a call counts as it receives.
func (h *Backend) Counts(*protocol.Call) (protocol.Counts, error) {
	return protocol.Counts{Totals: h.totals, MostTokens: h.mostTokens, CallNumber: h.number, TagsAgree: h.tagsAgree}, nil
}

// Settled leaves an overflow of packed rows to the next call, as on a GPU. Only this rank knows of it, and its peers
// wait for that call.
func (h *Backend) Settled(*protocol.Call) bool { return h.faults.PackedOverflow.Load() == 0 }

func reinterpret[T, From any](from []From) []T {
	bytes := len(from) * int(unsafe.Sizeof(*new(From)))
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(from))), bytes/int(unsafe.Sizeof(*new(T))))
}

// arrays are those of the call's handle.
func (h *Backend) arrays(c *protocol.Call) protocol.Arrays[[]int32] {
	arrays, _ := protocol.ArraysOf(c, len(h.slotIslands.ForwardedRanks), func(v *tensor.View, first, words int) []int32 {
		if v.Data == nil {
			return nil
		}
		return tensor.Elements[int32](v)[first:][:words]
	})
	return arrays
}

// rowOf is empty for an absent view.
func rowOf[T any](v *tensor.View, row, length int) []T {
	if !v.Present() {
		return nil
	}
	return tensor.Elements[T](v)[row*length:][:length]
}

func fill[T any](values []T, value T) {
	for i := range values {
		values[i] = value
	}
}

// fillWithNaN makes every value NaN, or every integer -1.
func fillWithNaN(memory []byte) { fill(memory, 0xFF) }

// signal is the twin of one in link.cuh.
type signal struct{ word atomic.Uint64 }

func (h *Backend) tag() uint64 { return h.number<<protocol.SignalValueBits | 1<<63 }

func (h *Backend) post(memory []byte, index, value int) {
	reinterpret[signal](memory)[index].word.Store(h.tag() | uint64(value)%(1<<protocol.SignalValueBits))
}

// read returns -1 for a signal that this call has not had.
func (h *Backend) read(memory []byte, index int) int {
	value := reinterpret[signal](memory)[index].word.Load() ^ h.tag()
	if value>>protocol.SignalValueBits != 0 {
		return -1
	}
	return int(value)
}

// area is where this rank writes the current call in a rank's memory, from an offset on.
func (h *Backend) area(rank, offset int) []byte {
	return h.memory.Ranks[rank][h.areas.Start(h.number, h.islands.Index()):][offset:h.areas.AreaBytes]
}

// delivered is where a sender writes it in this rank's.
func (h *Backend) delivered(sender, offset int) []byte {
	return h.memory.Ranks[h.Rank][h.areas.Start(h.number, h.slotIslands.Forwarders[sender])+offset:]
}

// posted reads a field of a rank's signature. A rank that is left out seems to agree, and to send no tokens.
func (h *Backend) posted(rank, field int) int {
	switch {
	case !h.ignores(rank):
		return h.read(h.delivered(rank, 0), rank*protocol.SignatureFields+field)
	case field == protocol.TokensField:
		return 0
	}
	return int(h.sent[field])
}

func (h *Backend) postSignature(sender int, posted protocol.Signature) {
	for _, rank := range h.islands.LocalPeers {
		for field := 0; field < protocol.SignatureFields && !h.ignores(rank); field++ {
			h.post(h.area(rank, 0), sender*protocol.SignatureFields+field, int(posted[field]))
		}
	}
}

func (h *Backend) countCall() { h.stateOf(h.Rank).Calls[0] = h.number }

// Start sends, and leaves the wait for peers to Finish. The second half of a dispatch has waited already, so it receives
// at once, or starts to stream.
func (h *Backend) Start(c *protocol.Call) (received bool, err error) {
	if c.Continues {
		h.receive(c, true)
		return !h.streaming, nil
	}
	h.prepare(c)
	h.send(c)
	return false, nil
}

// prepare comes before this rank writes anything for a call.
func (h *Backend) prepare(c *protocol.Call) {
	h.number, h.sent, h.heedsMask = h.stateOf(h.Rank).Calls[0]+1, c.Signature(), c.HeedsMask(&h.Config)
	h.holding, h.waiting, h.streaming = time.Now(), time.Time{}, false
	if c.HasHandle() {
		h.sent[protocol.DispatchIDField] = h.dispatchIDToPost(h.arrays(c).DispatchID[0])
	}
	if c.Flow == protocol.Rings && c.Operation != protocol.Refusal {
		h.clearOutdatedRings(c.Rings)
	}
	if c.Flow == protocol.Rings && c.OnlyCounts() && !h.checkExpertIDs(c) {
		h.sent[protocol.TokensField] |= protocol.BadExpertBit
	}
}

// send says whether it has, which a combine may not until its GEMM has ended.
func (h *Backend) send(c *protocol.Call) bool {
	if !h.pollTiles(c) {
		return false
	}
	h.holding = time.Time{}
	if h.broken() {
		return true
	}
	switch {
	case c.Flow == protocol.Rings:
	case c.Operation == protocol.Dispatch:
		h.sendTokens(c)
	case c.Operation == protocol.Combine:
		h.sendPartials(c)
	}
	h.postSignature(h.Rank, h.sent)
	return true
}

// ErrErased ends a call that was in flight, as a refusal may be without its caller knowing, when the buffer was reset.
var ErrErased = errors.New("the buffer's memory was zeroed while this call was in flight, so the call delivered nothing")

// Finish sends what a GEMM has held up, waits a short while for the signatures, and then receives or streams.
func (h *Backend) Finish(c *protocol.Call) (received bool, err error) {
	switch {
	case !h.holding.IsZero() && !h.send(c):
		return false, nil
	case h.faults.Unfinished.Load() != 0:
		h.receive(c, false)
		return true, nil
	case h.posted(h.Rank, 0) < 0:
		h.receive(c, false)
		return true, ErrErased
	case h.waiting.IsZero():
		h.waiting, h.sequences = time.Now(), h.signatureSequences(tensor.Elements[int64](&c.WaitTimes))
	}
	if over := h.runSequences(); !over || h.streaming {
		return over, nil
	}
	h.receive(c, !h.broken() && c.Operation != protocol.Refusal && h.faults.Compare(h.sent, h.Ranks, h.posted))
	h.countCall()
	return !h.streaming || h.runSequences(), nil
}

func (h *Backend) receive(c *protocol.Call, agreed bool) {
	h.streaming = false
	switch {
	case c.Operation == protocol.Refusal:
	case c.Operation == protocol.Barrier:
		h.totals = []int32{-1}
		for rank := 0; agreed && rank < h.Ranks; rank++ {
			h.totals[0] = max(h.totals[0], int32(h.posted(rank, protocol.TokensField)))
		}
	case c.Flow == protocol.Rings:
		h.streaming, h.waiting, h.sequences = true, time.Now(), h.ringSequences(c, agreed)
	case c.Operation == protocol.Combine:
		h.sumPartials(c, h.isUsable(c, agreed))
	case !c.Drops:
		h.receiveTokens(c, h.isUsable(c, agreed))
	}
}

// isUsable says whether a call that the ranks may have agreed on can go ahead with its handle.
func (h *Backend) isUsable(c *protocol.Call, agreed bool) bool {
	if c.HasHandle() && h.sent[protocol.DispatchIDField] == protocol.InvalidDispatchID {
		h.faults.InvalidHandle.Store(1)
		return false
	}
	return agreed
}
