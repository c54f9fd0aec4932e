package protocol

import (
	"time"

	"moego/pkg/cuda"
	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// Config describes one rank's buffer.
type Config struct {
	Rank, Ranks int
	Device      tensor.Device
	Bytes       int           // for calls through Slots
	RingBytes   int           // for calls through Rings
	Timeout     time.Duration // of any one wait for a peer
	Shrinks     bool          // calls through Slots mask ranks that do not answer, and carry on
	TopK        int           // 0, or for a buffer of packed rows alone, the widest that Bytes is meant for
}

// Communicators is the number that the buffer has across islands: one for all ranks, or one for each.
func (c *Config) Communicators() int {
	if c.Shrinks {
		return c.Ranks
	}
	return 1
}

// WaitSlice is the longest that a wait on the host lasts before it returns to the caller, who may have signals to answer.
const WaitSlice = 50 * time.Millisecond

// Backend runs planned calls on one kind of device, or across islands.
type Backend interface {
	// Start sends, and also receives unless the call is split or would have to wait on the host.
	Start(c *Call) (received bool, err error)
	// Finish tries to receive, for a WaitSlice at most.
	Finish(c *Call) (received bool, err error)
	// Totals waits as long for what a call has counted, and returns nil if that is not known yet. The first total is -1
	// if a call through Slots has failed, and so is mostTokens if one through Rings has.
	Totals(c *Call) (totals []int32, mostTokens int, err error)
	// Settled says whether the host knows a call's faults once the call has received.
	Settled(c *Call) bool
	// HasBeenReset says whether a broken buffer's memory has been zeroed, by the end of a stream's queued work.
	HasBeenReset(stream cuda.Stream) (bool, error)
	EditMask(edit *MaskEdit, stream cuda.Stream) error
	Close() error
}

// Device is a Backend for the ranks of one island, and this rank's memory.
type Device interface {
	Backend
	Offer() peer.Offer
	Attach(offers []peer.Offer) error
	Address() uint64
	Faults() *Faults
	Packer() (Packer, error)
	PreparePacked() error
	CountDestinations(d *Destinations, stream cuda.Stream) error

	// CaptureOf identifies the graph capture that a stream is part of, and is 0 outside one.
	CaptureOf(stream cuda.Stream) (uint64, error)
	// OrderAfterLastCall makes a stream wait for the buffer's queued work.
	OrderAfterLastCall(stream cuda.Stream) error
	IsIdle(stream cuda.Stream) (bool, error)
	Synchronize() error
}

// Packer is a Backend that also works on what crosses between islands. headers.cuh, messages.cuh and compacted.cuh
// describe its jobs.
type Packer interface {
	Backend
	Watch
	Join(headers *tensor.View, side cuda.Stream)
	// Begin orders a call after the last one, and sets its Capture.
	Begin(c *Call) error
	// SwitchStream puts the following jobs on the side stream, or back on the call's.
	SwitchStream(c *Call, onSideStream bool) error

	WriteHeaders(c *Call, optimistic bool) error
	ReadHeaders(c *Call, optimistic bool) error
	// SeeHeaders waits a WaitSlice at most for the headers to reach the host.
	SeeHeaders(c *Call) (h Headers, seen bool, err error)
	WatchTransfer(c *Call, starts bool) error
	EndTransfer(rank int, stream cuda.Stream) error

	PackTokens(c *Call, sendBuffer *tensor.View) error
	ForwardTokens(c *Call, receiveBuffer *tensor.View) error
	// StagePartials is not done while the host waits for a GEMM.
	StagePartials(c *Call) (done bool, err error)
	PackPartials(c *Call, sendBuffer *tensor.View) error

	NumberForIslands(c *Call) error
	CompactTokens(c *Call, s Compacted) error
	NumberForLocalPeers(c *Call) error
	SumCompacted(c *Call, s Compacted) error

	BreakBuffer()
}

// Watch is the part of a Packer that another thread may use during any of its other methods but Close.
type Watch interface {
	// Abort gives up on the transfers.
	Abort()
	// Drop gives up on the communicator to one peer.
	Drop(rank int)
	IsDropped(rank int) bool
	// TransferID differs for each transfer on a communicator, and is 0 between them.
	TransferID(communicator int) uint64
	// Mismatched returns the headers, if ranks have optimistically queued transfers that do not match.
	Mismatched() *Headers
}

// UnevenBit is set in the id of a transfer of rows for the rings, which ranks may end any time apart.
const UnevenBit = 2

// Compacted is a staging buffer with a run of slots for each island.
type Compacted struct {
	Slots     *tensor.View
	SlotBytes int
	Starts    []int
}

// Destinations is what each rank works out alone before a dispatch through Rings: where its tokens go.
type Destinations struct {
	TopKIdx                          tensor.View
	Experts                          int
	RankCounts, ExpertCounts, InRank tensor.View
	IslandCounts                     tensor.View // across islands
}

// MaskEdit masks or unmasks a range of ranks, or reads the mask.
type MaskEdit struct {
	Status     tensor.View // if present, it gets a copy, and nothing changes
	First, End int
	Masks      bool
}
