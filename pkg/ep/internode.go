package ep

import (
	"errors"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/internode"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// What a client with a network does besides serving transfers.

// HeaderBytes is the size of one rank's header for another.
func (b *Buffer) HeaderBytes() int { return 4 * protocol.HeaderWords(b.Ranks) }

// Join must come before the first call across islands. It takes memory for the headers, and a stream for the transfers of
// calls that only send. Both must last until Close.
func (b *Buffer) Join(headers *tensor.View, side cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Dense(headers, tensor.Uint8, 2, b.Ranks*b.HeaderBytes())
	if c.Err != nil {
		return c.Err
	}
	return b.acrossIslands(func() error { b.internode.Join(headers, side); return nil })
}

func (b *Buffer) acrossIslands(work func() error) error {
	if b.internode == nil {
		return errors.New("the buffer's ranks are all on one island")
	}
	return b.locked(work)
}

// Abort says that a request for staging or for a transfer could not be served. The call and all later ones fail.
func (b *Buffer) Abort(cause error) error {
	return b.acrossIslands(func() error { b.internode.Fail(cause); return nil })
}

// Drop says that the communicator to a peer has failed. The peer is masked from then on, and calls through the rings fail.
func (b *Buffer) Drop(rank int) error {
	return b.acrossIslands(func() error { b.internode.Watch().Dropped[rank].Store(1); return nil })
}

// EndTransfer follows the transfer with one peer, on a GPU on its stream, and so stops its clock.
func (b *Buffer) EndTransfer(rank int, stream cuda.Stream) error {
	return b.acrossIslands(func() error { return b.internode.EndTransfer(rank, stream) })
}

// Report is what a client must do about its transfers.
type Report = internode.Report

// CheckCommunicators is for a thread of the client's own to ask now and then. It never waits.
func (b *Buffer) CheckCommunicators() Report { return b.internode.CheckCommunicators() }

// ExtendTimeout doubles the timeout of the current transfer with a peer, which is itself waiting for another. It never
// waits.
func (b *Buffer) ExtendTimeout(rank int) { b.internode.ExtendTimeout(rank) }

// MarkCleanExit says that the process is about to exit with its work done. Only the client can know that of a GPU's
// work.
func (b *Buffer) MarkCleanExit() error {
	return b.acrossIslands(func() error { return b.livenessFile.SetIdle(b.stage != receiving) })
}

// showIdle keeps the liveness file up to date on the CPU, where a call has ended once it has received.
func (b *Buffer) showIdle() error {
	if b.internode == nil || b.Device != tensor.CPU {
		return nil
	}
	hasWorkLeft := b.stage == receiving || b.call.Flow == Rings && b.call.OnlyCounts()
	return b.livenessFile.SetIdle(!hasWorkLeft)
}
