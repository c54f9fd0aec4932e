// Package ep moves tokens to their experts' ranks and back: through memory that the ranks share, and where they share
// none, through forwarders. docs/internals describes both protocols, and has a glossary.
package ep

import (
	"cmp"
	"errors"
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/topology"
)

// backend runs checked calls on one kind of device.
type backend interface {
	offer() peer.Offer
	attach(offers []peer.Offer) error
	faults() *faults
	// hasBeenReset says whether a broken buffer's memory has been zeroed, by the end of a stream's queued work.
	hasBeenReset(stream cuda.Stream) (bool, error)
	editMask(edit *maskEdit, stream cuda.Stream) error
	// settled says whether the host knows a call's faults once the call has received.
	settled(c *call) bool
	withPacking() (packer, error)
	prepareElastic() error
	address() uint64 // of this rank's memory
	// start sends, and also receives unless it is split or would have to wait on the host.
	start(c *call, split bool) (received bool, err error)
	// finish tries to receive, for a short while at most.
	finish(c *call) (received bool, err error)
	// abandoned says whether the call's send went into a graph capture that has since ended.
	abandoned(c *call) (bool, error)
	// orderAfterLastCall makes a stream wait for the buffer's queued work.
	orderAfterLastCall(stream cuda.Stream) error
	countDestinations(c *Destinations, stream cuda.Stream) error
	totals(c *call) ([]int32, error)
	mostTokens() int // on any rank, in the Route that the totals come from; -1 if it has a fault
	synchronize() error
	close() error
}

// Buffer is one rank's end of the exchange. Its calls are collective: all ranks make them in the same order.
type Buffer struct {
	Config
	Transport peer.Transport

	sites        []topology.Site
	islands      *islands
	internode    *internodeBackend // the backend, across islands
	areas        areas
	growth       int // its low-latency memory is this many times Bytes
	ringsAt      int
	livenessFile *peer.LivenessFile
	watch        *peer.Watch // of the peers on this host
	nonce        uint16      // the same on all ranks; it keeps this buffer's handles apart from another's
	mutex        sync.Mutex
	backend      backend // nil once closed
	current      call
	earlier      error // a fault that was found when a later call started
	starts       int   // of calls and their second halves
	halves       int
	lost         error // why the buffer is broken, once that has been found
	pending      bool  // the current call has sent but not received

	pass       *pass // nil outside one
	mostTokens int
}

// ErrClosed is the result of using a closed buffer.
var ErrClosed = errors.New("the buffer has been destroyed")

func (b *Buffer) locked(work func() error) error {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.backend == nil {
		return ErrClosed
	}
	return work()
}

// Started describes a call that has sent.
type Started struct {
	Received bool // or else Receive must follow
	// Faulted says that Fault has an earlier call's failure to report. This call goes ahead all the same: ranks learn
	// of a failure at different moments, and would fall out of step if each then left out a call.
	Faulted bool
}

// start begins the call that prepare leaves in b.current.
func (b *Buffer) start(split bool, prepare func()) (started Started, err error) {
	err = b.locked(func() error {
		if b.pending {
			return errors.New("the previous call must receive before the next one starts")
		}
		prepare()
		if b.pass != nil {
			b.current.caller = b.pass.caller
		}
		if !b.current.continues && b.earlier == nil {
			b.earlier = b.fault()
		}
		b.holdEarlierFault()
		switch {
		case b.lost == nil:
			started.Faulted = b.earlier != nil
			started.Received, err = b.backend.start(&b.current, split)
		case b.current.kind == refusalKind: // a broken buffer sends nothing, and has no step to keep
			b.earlier, started.Received = nil, true
		default:
			err, b.earlier = cmp.Or(b.earlier, b.lost), nil
		}
		b.pending = err == nil && !started.Received
		if err == nil {
			b.starts++
			if b.current.continues {
				b.halves++
			}
			return b.showIdle()
		}
		return err
	})
	return started, err
}

// Starts counts the calls that have started, for a caller that was interrupted and cannot tell whether its last one did.
// Their second halves count too.
func (b *Buffer) Starts() (starts int, err error) {
	err = b.locked(func() error { starts = b.starts; return nil })
	return starts, err
}

// Calls is Starts without the second halves, and so is what the peers have seen.
func (b *Buffer) Calls() (calls int, err error) {
	err = b.locked(func() error { calls = b.starts - b.halves; return nil })
	return calls, err
}

// Progress is the outcome of trying to complete a call that has only sent.
type Progress int

// The outcomes.
const (
	Waiting Progress = iota
	Received
	Abandoned // the send was captured in a graph without its receive
)

// Receive tries to complete the call that has only sent. It waits on the host for a moment at most, so that the caller
// can answer signals between tries. It also reports the call's faults, where the host knows them by then.
func (b *Buffer) Receive() (progress Progress, err error) {
	err = b.locked(func() error {
		if progress, err = b.receive(); err == nil && progress == Received && b.backend.settled(&b.current) {
			return b.currentFault()
		}
		return err
	})
	return progress, err
}

// MakeWay is Receive on behalf of a later call. Faults are left for that call to find.
func (b *Buffer) MakeWay() (progress Progress, err error) {
	err = b.locked(func() error {
		// Its send has not run, and may never: a real receive would wait for it in vain.
		if abandoned, err := b.backend.abandoned(&b.current); b.pending && (abandoned || err != nil) {
			b.pending, progress = false, Abandoned
			return err
		}
		progress, err = b.receive()
		if errors.Is(err, errErased) {
			progress, err = Received, nil
		}
		return err
	})
	return progress, err
}

func (b *Buffer) receive() (Progress, error) {
	if b.pending {
		received, err := b.backend.finish(&b.current)
		b.pending = !received
		if b.pending || err != nil {
			return Waiting, err
		}
		return Received, b.showIdle()
	}
	return Received, nil
}

// Refuse takes the place of a call whose arguments this rank rejected, so that its peers fail at once and stay in step.
func (b *Buffer) Refuse(stream cuda.Stream) (Started, error) { return b.refuse(stream, false) }

// RefuseNormal is Refuse for a normal-mode call, which masked peers wait for too.
func (b *Buffer) RefuseNormal(stream cuda.Stream) (Started, error) { return b.refuse(stream, true) }

func (b *Buffer) refuse(stream cuda.Stream, normal bool) (Started, error) {
	return b.start(false, func() {
		b.current = call{kind: refusalKind, shape: Shape{Ranks: b.Ranks}, stream: stream, refusesNormal: normal}
	})
}

// OrderAfterLastCall makes a stream wait for the work that the buffer has queued.
func (b *Buffer) OrderAfterLastCall(stream cuda.Stream) error {
	return b.locked(func() error { return b.backend.orderAfterLastCall(stream) })
}

// Memory is the address and size of this rank's memory for one mode. It lasts until Close.
func (b *Buffer) Memory(lowLatency bool) (address uint64, bytes int, err error) {
	err = b.locked(func() error {
		address, bytes = b.backend.address(), b.Bytes*b.growth
		if !lowLatency {
			address, bytes = address+uint64(b.ringsAt), b.RingBytes
		}
		return nil
	})
	return address, bytes, err
}

// AwaitDevice waits for all the work on the buffer's device. Other threads may go on using the buffer meanwhile.
func (b *Buffer) AwaitDevice() error {
	var device backend
	if err := b.locked(func() error { device = b.backend; return nil }); err != nil {
		return err
	}
	return device.synchronize()
}

// Synchronize is AwaitDevice and then Fault.
func (b *Buffer) Synchronize() error {
	if err := b.AwaitDevice(); err != nil {
		return err
	}
	return b.Fault()
}

// Close waits for the buffer's device and frees everything. It does not wait for peers.
func (b *Buffer) Close() error {
	return b.locked(func() error {
		defer func() { b.backend = nil }()
		err := b.backend.synchronize() // during which the watch may still have to end a wait
		if b.watch != nil {
			b.watch.Stop()
		}
		return errors.Join(err, b.livenessFile.Close(), b.backend.close())
	})
}
