package ep

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/tensor"
)

const (
	spinTime  = 50 * time.Microsecond // before a wait starts to sleep, since ranks may outnumber cores
	napTime   = 50 * time.Microsecond
	sliceTime = 50 * time.Millisecond // before a wait returns to the caller
)

// cpuBackend runs the protocol in its plainest form: a rank writes everything, and its announcement comes last and
// stands for it all. Go's atomics are sequentially consistent, which orders the rows before the announcement.
type cpuBackend struct {
	Config
	islands *islands
	areas   areas
	memory  *peer.HostMemory
	record  faults

	sent    signature
	heard   []bool
	waiting time.Time // since when; zero before the first try to receive

	// Of a normal-mode call, once the ranks have been heard.
	streaming    bool
	streamNumber uint64
	steps        []step
	routed       []int32
}

func newCPUBackend(config Config, islands *islands, areas areas, bytes int) (backend, error) {
	memory, err := peer.NewHostMemory(bytes)
	if err != nil {
		return nil, err
	}
	return &cpuBackend{Config: config, islands: islands, areas: areas, memory: memory, heard: make([]bool, config.Ranks)}, nil
}

func (h *cpuBackend) offer() peer.Offer                    { return h.memory.Offer }
func (h *cpuBackend) attach(offers []peer.Offer) error     { return h.memory.Attach(offers) }
func (h *cpuBackend) faults() *faults                      { return &h.record }
func (h *cpuBackend) takeFault() error                     { return h.record.take(h.Timeout) }
func (h *cpuBackend) settled(*call) bool                   { return true }
func (h *cpuBackend) address() uint64                      { return addressOf(&h.memory.Ranks[h.Rank][0]) }
func (h *cpuBackend) orderAfterLastCall(cuda.Stream) error { return nil }
func (h *cpuBackend) abandoned(*call) (bool, error)        { return false, nil }
func (h *cpuBackend) synchronize() error                   { return nil }
func (h *cpuBackend) close() error                         { return h.memory.Close() }

func reinterpret[T any](bytes []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(bytes))), len(bytes)/int(unsafe.Sizeof(element)))
}

// completedCalls is kept where a GPU's first block keeps it: see State in link.cuh.
func (h *cpuBackend) completedCalls() *uint64 { return &reinterpret[uint64](h.memory.Ranks[h.Rank])[1] }

func (h *cpuBackend) number() uint64 { return *h.completedCalls() + 1 }

func (h *cpuBackend) tag() uint64 { return (h.number() | 1<<47) << 16 }

// area is the current call's area in a rank's memory, from an offset on.
func (h *cpuBackend) area(rank, offset int) []byte {
	return h.memory.Ranks[rank][h.areas.start(h.number()):][offset:h.areas.areaBytes]
}

func (h *cpuBackend) signal(rank, offset, index int) *atomic.Uint64 {
	return &reinterpret[atomic.Uint64](h.area(rank, offset))[index]
}

func (h *cpuBackend) post(rank, offset, index, value int) {
	h.signal(rank, offset, index).Store(h.tag() | uint64(value))
}

func (h *cpuBackend) read(offset, index int) int {
	return int(uint16(h.signal(h.Rank, offset, index).Load()))
}

func (h *cpuBackend) announced(rank, field int) int { return h.read(0, rank*signatureFields+field) }

func (h *cpuBackend) start(c *call, _ bool) (received bool, err error) {
	if h.record.timedOut.Load() != 0 {
		return false, h.record.take(h.Timeout)
	}
	if h.streaming = c.continues; c.continues {
		h.steps, h.waiting = h.normalSteps(c, true), time.Now()
		return false, nil
	}
	h.prepare(c)
	switch c.kind {
	case dispatchKind:
		h.sendTokens(c)
	case combineKind:
		h.sendResults(c)
	}
	h.announce(h.Rank, h.sent)
	return false, nil
}

// prepare comes before this rank announces a call.
func (h *cpuBackend) prepare(c *call) {
	h.sent, h.waiting, h.streaming = c.signature(), time.Time{}, false
	clear(h.heard)
	switch c.kind {
	case combineKind:
		h.sent[originField] = *routesOf(&c.results.Routes, c.shape).origin
	case scatterKind, gatherKind:
		h.sent[originField] = int32(uint16(c.origin()))
	}
	if c.kind.isNormal() {
		h.clearOutdatedRings(c.rows.rings)
	}
}

func (h *cpuBackend) announce(sender int, announced signature) {
	for _, rank := range h.islands.neighbours {
		for field, value := range announced {
			h.post(rank, 0, sender*signatureFields+field, int(value))
		}
	}
}

func (h *cpuBackend) finish(c *call) (received bool, err error) {
	if h.streaming {
		return h.pump(), nil
	}
	waitTimes := &c.tokens.WaitTimes
	if c.kind == combineKind {
		waitTimes = &c.results.WaitTimes
	}
	heardAll := h.hear(tensor.Elements[int64](waitTimes))
	if !heardAll && time.Since(h.waiting) < h.Timeout {
		return false, nil
	}
	if !heardAll {
		for rank, heard := range h.heard {
			if !heard {
				h.record.missingRanks[rank].Store(1)
			}
		}
		h.record.timedOut.Store(1)
	}
	switch c.kind {
	case dispatchKind:
		h.placeTokens(c, heardAll && h.agree())
	case combineKind:
		h.sumResults(c, heardAll && h.agree())
	case routeKind, scatterKind, gatherKind:
		h.streaming, h.streamNumber, h.waiting = true, h.number(), time.Now()
		h.steps = h.normalSteps(c, heardAll && h.agree())
	}
	*h.completedCalls()++
	return !h.streaming || h.pump(), nil
}

// hear waits a short while for every rank's announcement, and adds the nanoseconds that each took to waitTimes.
func (h *cpuBackend) hear(waitTimes []int64) bool {
	start := time.Now()
	if h.waiting.IsZero() {
		h.waiting = start
	}
	for {
		all := true
		for rank := range h.heard {
			if h.heard[rank] {
				continue
			}
			h.heard[rank] = (h.signal(h.Rank, 0, rank*signatureFields+tokensField).Load()^h.tag())>>16 == 0
			all = all && h.heard[rank]
			if h.heard[rank] && waitTimes != nil {
				waitTimes[rank] += time.Since(h.waiting).Nanoseconds()
			}
		}
		switch elapsed := time.Since(start); {
		case all || elapsed > min(sliceTime, h.Timeout):
			return all
		case elapsed > spinTime:
			time.Sleep(napTime)
		default:
			runtime.Gosched()
		}
	}
}

func (h *cpuBackend) agree() bool { return h.record.compare(h.sent, h.Ranks, h.announced) }

// routes is the twin of Routes in link.cuh.
type routes struct {
	rows, choices []int32
	origin        *int32
}

func routesOf(v *tensor.View, s Shape) routes {
	words, split := tensor.Elements[int32](v), s.ExpertRows()*s.TopK
	return routes{words[:split], words[split : len(words)-1], &words[len(words)-1]}
}
