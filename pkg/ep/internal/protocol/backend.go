package protocol

import (
	"time"

	"moego/pkg/cuda"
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
	TopK        int           // the widest that an elastic buffer's Bytes is meant for; 0 in any other buffer
	TransferSMs int           // the most that its client's transfers between islands take
}

// IsElastic says that the buffer's calls all have packed rows.
func (c *Config) IsElastic() bool { return c.TopK != 0 }

// Communicators is the number that the buffer has across islands: one for all ranks, or one for each.
func (c *Config) Communicators() int {
	if c.Shrinks {
		return c.Ranks
	}
	return 1
}

// WaitSlice is the longest that a wait on the host lasts before it returns to the caller, who may have signals to answer.
const WaitSlice = 50 * time.Millisecond

// Counts are what the host waits for in a call that WaitsForCounts.
type Counts struct {
	Totals     []int32 // as a Call's. The first is -1 if a call through Slots has failed
	MostTokens int     // on any rank, or -1 if a call through Rings has failed
	CallNumber uint64  // the device's count of calls, which includes the replays of graphs
	TagsAgree  bool    // as a Call's, if it has a Tag
}

// Backend runs planned calls on one kind of device, or across islands.
type Backend interface {
	// Start sends, and also receives unless the call is split or would have to wait on the host.
	Start(c *Call) (received bool, err error)
	// Finish tries to receive, for a WaitSlice at most.
	Finish(c *Call) (received bool, err error)
	// Counts waits as long for what a call has counted. Their Totals are nil if that is not known yet.
	Counts(c *Call) (Counts, error)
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
	Linker
	Address() uint64
	// Trace is where kernels list their writes, if they do.
	Trace() Memory
	Faults() *Faults
	Packer() Packer
	PreparePacked() error
	CountDestinations(d *Destinations, stream cuda.Stream) error

	// CaptureOf identifies the graph capture that a stream is part of, and is 0 outside one.
	CaptureOf(stream cuda.Stream) (uint64, error)
	// OrderAfterLastCall makes a stream wait for the buffer's queued work.
	OrderAfterLastCall(stream cuda.Stream) error
	IsIdle(stream cuda.Stream) (bool, error)
	Synchronize() error
}

// Memory is a part of a rank's, which lasts until Close.
type Memory struct{ Address, Bytes int }

// Packer is a Backend that also works on what crosses between islands, in a call's staging. headers.cuh, messages.cuh and
// compacted.cuh describe its jobs.
type Packer interface {
	Backend
	Join(headers *tensor.View, side cuda.Stream)
	// Begin orders a call after the last one, and sets its Capture.
	Begin(c *Call) error
	// UseSideStream puts the following jobs on the side stream, or back on the call's.
	UseSideStream(onSideStream bool)
	// AwaitOtherStream makes the one that has the following jobs wait for what the other has queued.
	AwaitOtherStream() error

	WriteHeaders(c *Call) error
	ReadHeaders(c *Call) error
	// AwaitHeaders waits a WaitSlice at most for the headers to reach the Watch.
	AwaitHeaders(c *Call) (seen bool, err error)
	WatchTransfer(c *Call, starts bool) error
	EndTransfer(rank int, stream cuda.Stream) error

	PackTokens(c *Call) error
	// SendOwnTokens is for a Direct map, where they are not among those that are forwarded.
	SendOwnTokens(c *Call) error
	ForwardTokens(c *Call) error
	PackWeights(c *Call) error
	// StagePartials is not done while the host waits for a GEMM.
	StagePartials(c *Call) (done bool, err error)
	PackPartials(c *Call) error

	NumberForIslands(c *Call) error
	CompactTokens(c *Call) error
	// NumberForLocalPeers numbers a dispatch's forwarded tokens up to the end of its Round.
	NumberForLocalPeers(c *Call) error
	// RenumberForCombine copies the handle's positions of those to the staging, in the order of a combine's rounds.
	RenumberForCombine(c *Call) error
	SumCompacted(c *Call) error

	BreakBuffer()

	// Another thread may use the next two during any of the other methods but Close.
	Watch() *Watch
	// Abort gives up on the transfers.
	Abort()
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
	Status tensor.View `name:"mask_status" optional:"true"` // if present, it gets 1 for each masked rank, and nothing changes
	First  int         `name:"rank_to_mask"`
	End    int
	Masks  bool `name:"mask"`
}
