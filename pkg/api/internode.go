package api

import (
	"errors"

	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// JoinIslands gives a buffer across islands its side stream, and the memory for its headers.
func JoinIslands(address int64) int64 {
	type arguments struct {
		onStream
		Headers tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.Join(&a.Headers, a.Stream)) })
}

// FastRequestedTransfer returns the request's number, whether it is on the side stream, and for a transfer whether it is
// of the headers, the bytes to and from each rank, where those start, and the peers to leave out.
func FastRequestedTransfer(address int64) int64 {
	type transfer struct {
		Number                  int
		OnSideStream, OfHeaders bool
		Send, Receive           []int
		SendAt, ReceiveAt       int
		Skip                    []int
	}
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (transfer, error) {
		r := b.request
		return transfer{r.Number, r.OnSideStream, r.OfHeaders, r.Send, r.Receive, r.SendAt, r.ReceiveAt, r.Skip}, nil
	})
}

// Abort says why a request could not be served.
func Abort(address int64) int64 {
	type arguments struct {
		onBuffer
		Cause string
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.Abort(errors.New(a.Cause))) })
}

// MarkCleanExit says that the process is about to exit with its work done.
func MarkCleanExit(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (frame.None, error) { return done(b.MarkCleanExit()) })
}

type onPeer struct {
	onBuffer
	Peer int
}

// DropCommunicator says that the communicator to a peer has failed.
func DropCommunicator(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *onPeer) (frame.None, error) { return done(b.Drop(a.Peer)) })
}

// EndTransfer follows the transfer with one peer.
func EndTransfer(address int64) int64 {
	type arguments struct {
		onStream
		Peer int
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.EndTransfer(a.Peer, a.Stream)) })
}

// FastCheckCommunicators says whether the buffer is still open, and returns its ep.Report. Daemon threads call it and the
// next, which could not take the GIL back while the interpreter exits.
func FastCheckCommunicators(address int64) int64 {
	type report struct {
		IsOpen bool
		ep.Report
	}
	return frame.Serve(address, func(a *onBuffer) (r report, _ error) {
		if b, err := a.find(); err == nil {
			r = report{true, b.CheckCommunicators()}
		}
		return r, nil
	})
}

// FastExtendTimeout gives a peer that is itself held up more time.
func FastExtendTimeout(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *onPeer) (frame.None, error) {
		b.ExtendTimeout(a.Peer)
		return done(nil)
	})
}
