package ep

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Request is what a call across islands needs its caller to do next, on the call's stream. An empty one only says that
// the call is waiting for a peer.
type Request struct {
	// Number goes to the next Buffer.Next once the request has been served. Until then the request is repeated.
	Number int `json:",omitempty"`

	// Staging has the sizes in bytes of the StagingBuffers to pass to Buffer.SetStaging.
	Staging []int `json:",omitempty"`

	// Send and Receive ask for an all-to-all from the send buffer to the receive buffer, and have its bytes for each
	// rank.
	Send, Receive []int `json:",omitempty"`
	Headers       bool  `json:",omitempty"` // between the halves of the headers' memory instead
	OnSideStream  bool  `json:",omitempty"` // on the side stream instead
	Skip          []int `json:",omitempty"` // where each peer has a communicator of its own: those to leave out
}

// StagingBuffers is memory that the caller keeps for a call until the call has received. Kept goes into a dispatch's
// handle.
type StagingBuffers struct{ SendBuffer, ReceiveBuffer, Kept tensor.View }

// packer is a backend that can also work on what crosses between islands. kernels/internode describes each job.
type packer interface {
	backend
	join(headers *tensor.View, side cuda.Stream)
	// begin orders a call after the last one, and says whether it is being captured.
	begin(c *call) (captured bool, err error)
	// switchStream puts the following jobs on the side stream, or back on the call's.
	switchStream(c *call, onSideStream bool) error

	writeHeaders(c *call, optimistic bool) error
	readHeaders(c *call, optimistic bool) error
	// seeHeaders waits a short while for the headers to reach the host.
	seeHeaders(c *call) (h headers, seen bool, err error)
	watchTransfer(c *call, starts bool) error
	watchHeaders()

	packTokens(c *call, sendBuffer *tensor.View) error
	forwardTokens(c *call, receiveBuffer *tensor.View) error
	awaitTiles(c *call, since time.Time) (over bool, err error)
	stageRows(c *call) error
	packReturnRegions(c *call, sendBuffer *tensor.View) error
	unpackRows(c *call, receiveBuffer *tensor.View) error
	stagePartials(c *call) error
	packPartials(c *call, sendBuffer *tensor.View) error

	numberForIslands(c *call) error
	compactTokens(c *call, s compacted) error
	numberForLocalPeers(c *call) error
	sumCompacted(c *call, s compacted) error

	endTransfer(rank int, stream cuda.Stream) error
	breakBuffer() // on the host's word

	// abort gives up on the transfers. It and those below may be called during any other method but close.
	abort()
	// drop gives up on the communicator to one peer.
	drop(rank int)
	isDropped(rank int) bool
	// transferID differs for each transfer on a communicator, and is 0 between them.
	transferID(communicator int) uint64
	// mismatched returns the headers, if ranks have optimistically queued transfers that do not match.
	mismatched() *headers
}

// stage is one step of a call across islands.
type stage struct {
	waits bool // for peers, so a call that only sends stops before it
	try   func() (done bool, err error)
}

func job(work func() error) stage {
	return stage{try: func() (bool, error) { return true, work() }}
}

// internodeBackend runs calls across islands. It has no network of its own: a call stops at each transfer, and hands its
// caller a Request. internode_calls.go has each call's stages, and docs/internals/hosts.md the protocol.
type internodeBackend struct {
	packer
	config  *Config
	islands *islands
	onGPU   bool

	pairwise     bool // each peer has a communicator of its own
	maskedByHand [MaxRanks]bool
	heedsMask    bool    // in the current call
	pairing      pairing // of the current call, if it has checked the headers

	stages        []stage
	request       *Request
	asked         int
	staging       StagingBuffers
	onSideStream  bool
	agreedHeaders *headers           // of the last call that checked them, if the ranks agreed
	agreedBefore  map[signature]bool // the low-latency calls that they have agreed on before

	watching sync.Mutex // guards what follows, and keeps the packer open
	clocks   [MaxRanks]transferClock
	closed   bool
	aborted  bool
	cause    error // nil if it was a deadline
}

// next runs the call up to its next request. It returns nil at the call's end, or before a wait that is not allowed.
// A failure is left for Receive to report.
func (r *internodeBackend) next(c *call, mayWait bool, served int) *Request {
	if r.request != nil && r.request.Number == served {
		r.request = nil
	}
	for r.request == nil && len(r.stages) > 0 && (mayWait || !r.stages[0].waits) {
		current, done, err := r.stages[0], false, error(nil)
		r.stages = r.stages[1:]
		if current.waits {
			err = r.useSideStream(c, false)
		}
		if err == nil {
			done, err = current.try()
		}
		switch {
		case err != nil || r.lost(): // what a stage that has timed out leaves behind must not be sent on
			r.fail(err)
		case !done:
			r.insert(current)
			return &Request{}
		}
	}
	return r.request
}

func (r *internodeBackend) insert(stages ...stage) { r.stages = slices.Concat(stages, r.stages) }

func (r *internodeBackend) useSideStream(c *call, onSideStream bool) error {
	if onSideStream == r.onSideStream || !r.onGPU {
		return nil
	}
	r.onSideStream = onSideStream
	return r.switchStream(c, onSideStream)
}

func (r *internodeBackend) finish(*call) (received bool, err error) {
	if len(r.stages) > 0 {
		r.stages = nil
		return true, errors.New("a call across hosts that is captured in a graph must have its hook captured too")
	}
	return true, nil
}

// settled holds for normal mode, whose calls wait for the headers.
func (r *internodeBackend) settled(c *call) bool {
	return r.packer.settled(c) || c.kind.isNormal() || r.lost()
}

func (r *internodeBackend) totals(c *call) ([]int32, error) {
	if c.reportsCounts {
		return r.packer.totals(c)
	}
	if r.agreedHeaders == nil {
		return make([]int32, 1+c.shape.LocalExperts()), nil
	}
	return r.agreedHeaders.totals(c.shape.LocalExperts()), nil
}

func (r *internodeBackend) lost() bool { return r.faults().lost() }

// fail ends the call, and the buffer with it: the peers' transfers would no longer have a match.
func (r *internodeBackend) fail(cause error) {
	r.watching.Lock()
	defer r.watching.Unlock()
	if !r.aborted {
		r.aborted, r.cause = true, cause
	}
	r.stages, r.request, r.agreedHeaders = nil, nil, nil
	r.abort()
	r.breakBuffer()
}

func (r *internodeBackend) mustAbort() bool {
	r.watching.Lock()
	defer r.watching.Unlock()
	if !r.closed && !r.aborted {
		r.aborted = r.mismatched() != nil || r.lost() || r.checkCommunicators()
		if r.aborted {
			r.abort()
		}
	}
	return r.aborted
}

// explain adds what the transfers have shown to the error of a broken buffer.
func (r *internodeBackend) explain(missing *MissingRanksError) error {
	r.watching.Lock()
	defer r.watching.Unlock()
	if mismatched := r.mismatched(); mismatched != nil {
		var record faults
		mismatched.agree(&record)
		return fmt.Errorf("%w, and its transfer between hosts was already queued: build a new buffer", record.take())
	}
	missing.Cause = r.cause
	return missing
}

// hasBeenReset is false because zeroing memory does not bring back an aborted communicator. It still waits for the
// stream, whose jobs find out which headers are missing.
func (r *internodeBackend) hasBeenReset(stream cuda.Stream) (bool, error) {
	_, err := r.packer.hasBeenReset(stream)
	return false, err
}

func (r *internodeBackend) editMask(edit *maskEdit, stream cuda.Stream) error {
	if edit.status.Present() {
		return r.packer.editMask(edit, stream)
	}
	if captured, err := r.begin(&call{stream: stream}); err != nil {
		return err
	} else if captured {
		return errors.New("across hosts the mask decides which transfers are queued, so a change to it cannot be captured in a graph")
	}
	for rank := edit.first; rank < edit.end; rank++ {
		r.maskedByHand[rank] = edit.masks
	}
	return r.packer.editMask(edit, stream)
}

func (r *internodeBackend) close() error {
	r.watching.Lock()
	r.closed = true
	r.watching.Unlock()
	return r.packer.close()
}

// Islands is the number of sets of ranks that can map each other's memory. With more than one, the caller moves bytes
// between them: it calls Join once, and after starting each call serves its Next requests.
func (b *Buffer) Islands() int { return b.islands.count() }

// HeaderBytes is the size of one rank's header for another.
func (b *Buffer) HeaderBytes() int { return 4 * headerWords(b.Ranks) }

// Join takes memory for the headers, and a stream for the transfers of calls that only send. Both must last until Close.
func (b *Buffer) Join(headers *tensor.View, side cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Dense(headers, tensor.Uint8, 2, b.Ranks*b.HeaderBytes())
	if c.Err != nil {
		return c.Err
	}
	return b.acrossIslands(func() error { b.internode.join(headers, side); return nil })
}

func (b *Buffer) acrossIslands(work func() error) error {
	if b.internode == nil {
		return errors.New("the buffer's ranks are all on one island")
	}
	return b.locked(work)
}

// Next runs the current call up to its next request, or returns nil if there is none. Then, if it was allowed to wait
// for peers, Receive ends the call.
func (b *Buffer) Next(mayWait bool, served int) (request *Request, err error) {
	err = b.acrossIslands(func() error {
		if abandoned, err := b.backend.abandoned(&b.current); abandoned || err != nil {
			return err
		}
		request = b.internode.next(&b.current, mayWait, served)
		return nil
	})
	return request, err
}

// SetStaging answers a request for memory.
func (b *Buffer) SetStaging(staging *StagingBuffers) error {
	return b.acrossIslands(func() error { b.internode.staging = *staging; return nil })
}

// Abort says that a request could not be served. The call and all later ones fail.
func (b *Buffer) Abort(cause error) error {
	return b.acrossIslands(func() error { b.internode.fail(cause); return nil })
}

// MustAbort says that the caller must abort the transfers that it has queued on a GPU, since they may never end.
// A thread of its own should ask now and then; it never waits.
func (b *Buffer) MustAbort() bool { return b.internode != nil && b.internode.mustAbort() }
