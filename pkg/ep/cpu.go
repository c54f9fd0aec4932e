package ep

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// cpuBackend runs the protocol in its plainest form: a rank writes everything and then posts its signature, so it needs
// no flags. Go's atomics are sequentially consistent, which orders the rows before the signature.
type cpuBackend struct {
	Config
	islands *islands
	areas   areas
	memory  *peer.HostMemory
	record  faults
	mask    mask

	sent      signature
	sentAs    uint64 // the call's number
	heedsMask bool
	holding   time.Time // since when a combine has waited for its rows; zero once it has sent
	arrived   []bool
	waiting   time.Time // since when; zero before the first try to receive

	// Of a normal-mode call, once every rank's signature has arrived.
	streaming    bool
	streamNumber uint64
	steps        []step
	routed       []int32
	mostRouted   int // tokens on any rank
}

func newCPUBackend(config Config, islands *islands, areas areas, bytes int) (backend, error) {
	memory, err := peer.NewHostMemory(bytes)
	if err != nil {
		return nil, err
	}
	return &cpuBackend{Config: config, islands: islands, areas: areas, memory: memory, arrived: make([]bool, config.Ranks)}, nil
}

func (h *cpuBackend) offer() peer.Offer                    { return h.memory.Offer }
func (h *cpuBackend) attach(offers []peer.Offer) error     { return h.memory.Attach(offers) }
func (h *cpuBackend) faults() *faults                      { return &h.record }
func (h *cpuBackend) address() uint64                      { return addressOf(&h.memory.Ranks[h.Rank][0]) }
func (h *cpuBackend) orderAfterLastCall(cuda.Stream) error { return nil }
func (h *cpuBackend) abandoned(*call) (bool, error)        { return false, nil }
func (h *cpuBackend) synchronize() error                   { return nil }
func (h *cpuBackend) close() error                         { return h.memory.Close() }

// settled leaves an elastic overflow to the next call, as on a GPU. Only this rank knows of it, and its peers wait for
// that call.
func (h *cpuBackend) settled(*call) bool { return h.record.elasticOverflow.Load() == 0 }

func reinterpret[T any](bytes []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(bytes))), len(bytes)/int(unsafe.Sizeof(element)))
}

func (h *cpuBackend) number() uint64 { return h.stateOf(h.Rank).calls[0] + 1 }

func (h *cpuBackend) countCall() { h.stateOf(h.Rank).calls[0]++ }

func tagOf(call uint64) uint64 { return (call | 1<<47) << 16 }

func (h *cpuBackend) tag() uint64 { return tagOf(h.number()) }

// errErased ends a call that was in flight, as a refusal may be without its caller knowing, when the buffer was reset.
var errErased = errors.New("the buffer's memory was zeroed while this call was in flight, so the call delivered nothing")

func (h *cpuBackend) isErased() bool {
	own := reinterpret[uint64](h.memory.Ranks[h.Rank][h.areas.start(h.sentAs, h.Rank):])[h.Rank*signatureFields]
	return (own^tagOf(h.sentAs))>>16 != 0
}

// area is where this rank writes the current call in a rank's memory, from an offset on.
func (h *cpuBackend) area(rank, offset int) []byte {
	return h.memory.Ranks[rank][h.areas.start(h.number(), h.Rank):][offset:h.areas.areaBytes]
}

// delivered is where a sender writes it in this rank's.
func (h *cpuBackend) delivered(sender, offset int) []byte {
	return h.memory.Ranks[h.Rank][h.areas.start(h.number(), sender)+offset:]
}

func (h *cpuBackend) signal(sender, offset, index int) *atomic.Uint64 {
	return &reinterpret[atomic.Uint64](h.delivered(sender, offset))[index]
}

func (h *cpuBackend) post(rank, offset, index, value int) {
	reinterpret[atomic.Uint64](h.area(rank, offset))[index].Store(h.tag() | uint64(value))
}

func (h *cpuBackend) read(sender, offset, index int) int {
	return int(uint16(h.signal(sender, offset, index).Load()))
}

// posted reads a field of a rank's signature. A rank that is left out seems to agree, and to send no tokens.
func (h *cpuBackend) posted(rank, field int) int {
	switch {
	case !h.ignores(rank):
		return h.read(rank, 0, rank*signatureFields+field)
	case field == tokensField:
		return 0
	}
	return int(h.sent[field])
}

func (h *cpuBackend) start(c *call, _ bool) (received bool, err error) {
	if c.continues && c.elasticDispatch != nil { // whose slots are in the area of the call that has been counted
		h.stateOf(h.Rank).calls[0]--
		defer h.countCall()
		h.receiveElastic(c, true)
		return true, nil
	}
	h.streaming = c.continues
	if c.continues {
		h.steps, h.waiting = h.normalSteps(c, true), time.Now()
		return false, nil
	}
	h.prepare(c)
	if c.awaitsTiles() {
		h.holding = time.Now()
		if !h.pollTiles(c, h.holding) {
			return false, nil
		}
	}
	h.send(c)
	return false, nil
}

func (h *cpuBackend) send(c *call) {
	h.holding = (time.Time{})
	if h.broken() {
		return
	}
	switch c.kind {
	case dispatchKind, elasticDispatchKind, elasticRepeatKind:
		h.sendTokens(c)
	case elasticCombineKind:
		h.sendPartials(c)
	case combineKind:
		h.sendResults(c)
	}
	h.postSignature(h.Rank, h.sent)
}

// prepare comes before this rank posts a call's signature.
func (h *cpuBackend) prepare(c *call) {
	h.sent, h.waiting, h.streaming, h.heedsMask = c.signature(), time.Time{}, false, c.leavesOutRanks(&h.Config)
	h.sentAs = h.number()
	clear(h.arrived)
	switch c.kind {
	case combineKind:
		h.sent[dispatchIDField] = h.dispatchIDToPost(*routesOf(&c.results.Routes, c.shape).dispatchID)
	case elasticRepeatKind, elasticCombineKind:
		h.sent[dispatchIDField] = int32(uint16(tensor.Elements[int32](&c.handle().Record)[h.islands.recordOf(c.shape).dispatchIDAt]))
	case routeKind:
		if !h.checkExpertIDs(c.shape, &c.normalDispatch.Tokens.TopKIdx) {
			h.sent[tokensField] |= badExpertBit
		}
	case normalDispatchKind, normalCombineKind:
		h.sent[dispatchIDField] = h.dispatchIDToPost(c.dispatchID())
	}
	if c.kind.isNormal() {
		h.clearOutdatedRings(c.rows.rings)
	}
}

func (h *cpuBackend) postSignature(sender int, posted signature) {
	for _, rank := range h.islands.localPeers {
		for field := 0; field < signatureFields && !h.ignores(rank); field++ {
			h.post(rank, 0, sender*signatureFields+field, int(posted[field]))
		}
	}
}

func (h *cpuBackend) finish(c *call) (received bool, err error) {
	if !h.holding.IsZero() {
		if !h.pollTiles(c, h.holding) {
			return false, nil
		}
		h.send(c)
	}
	switch {
	case h.record.unfinished.Load() != 0:
		h.receive(c, false)
		return true, nil
	case h.isErased():
		h.receive(c, false)
		return true, errErased
	case h.streaming:
		return h.runSteps(), nil
	case !h.awaitSignatures(tensor.Elements[int64](c.waitTimes())):
		return false, nil
	}
	h.receive(c, !h.broken() && c.kind != refusalKind && h.record.compare(h.sent, h.Ranks, h.posted))
	h.countCall()
	return !h.streaming || h.runSteps(), nil
}

func (h *cpuBackend) receive(c *call, agreed bool) {
	switch c.kind {
	case dispatchKind:
		h.placeTokens(c, agreed)
	case combineKind:
		h.sumResults(c, agreed)
	case elasticDispatchKind, elasticRepeatKind:
		h.receiveElastic(c, agreed)
	case elasticCombineKind:
		h.sumPartials(c, agreed)
	case barrierKind:
		h.reportBarrier(agreed)
	case routeKind, normalDispatchKind, normalCombineKind:
		h.streaming, h.streamNumber, h.waiting = true, h.number(), time.Now()
		h.steps = h.normalSteps(c, agreed)
	}
}

// routes is the twin of Routes in call.cuh.
type routes struct {
	rows, expertIDs []int32
	dispatchID      *int32
}

func routesOf(v *tensor.View, s Shape) routes {
	words, split := tensor.Elements[int32](v), s.ExpertRows()*s.TopK
	return routes{words[:split], words[split : len(words)-1], &words[len(words)-1]}
}
