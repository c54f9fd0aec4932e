package api

import (
	"errors"

	"moego/pkg/ep"
	"moego/pkg/frame"
)

// JoinIslands gives a buffer across islands the memory for its headers, and its side stream.
func JoinIslands(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		headers := f.Tensor("the headers")
		return b.Join(&headers, readStream(&f))
	})
}

// NextRequest returns ep.Buffer.Next in JSON.
func NextRequest(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		request, err := b.Next(f.Bool("whether it may wait"), f.Int("the request served"))
		if err != nil {
			return err
		}
		return returnJSON(&f, request)
	})
}

// SetStaging answers a request for memory.
func SetStaging(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		return b.SetStaging(&ep.StagingBuffers{
			SendBuffer: f.Tensor("the send buffer"), ReceiveBuffer: f.Tensor("the receive buffer"), Kept: f.Tensor("the kept buffer"),
		})
	})
}

// Abort says why a request could not be served.
func Abort(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.Abort(errors.New(f.Text("the cause"))) })
}

// MarkCleanExit says that the process is about to exit with its work done.
func MarkCleanExit(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.MarkCleanExit() })
}

// DropCommunicator says that the communicator to a peer has failed.
func DropCommunicator(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.Drop(f.Int("the peer")) })
}

// EndTransfer follows the transfer with one peer.
func EndTransfer(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		return b.EndTransfer(f.Int("the peer"), readStream(&f))
	})
}

// FastCheckCommunicators returns ep.Buffer's MustAbort and Communicators in JSON, or null once the buffer is closed.
// Daemon threads call it and the next, which could not take the GIL back while the interpreter exits.
func FastCheckCommunicators(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		buffer, ok := buffers.Load(f.Int("the buffer"))
		if !ok {
			return returnJSON(&f, nil)
		}
		aborts := buffer.(*ep.Buffer).MustAbort()
		dropped, slow := buffer.(*ep.Buffer).Communicators()
		return returnJSON(&f, []any{aborts, append([]int{}, dropped...), append([]int{}, slow...)})
	})
}

// FastExtendTimeout gives a peer that is itself held up more time.
func FastExtendTimeout(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { b.ExtendTimeout(f.Int("the peer")); return nil })
}
