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

// Lend answers a request for memory.
func Lend(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		return b.Lend(&ep.Boxes{Outbox: f.Tensor("the outbox"), Inbox: f.Tensor("the inbox"), Kept: f.Tensor("the kept box")})
	})
}

// Sever says why a request could not be served.
func Sever(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.Sever(errors.New(f.Text("the cause"))) })
}

// Farewell says that the process is about to exit with its work done.
func Farewell(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.Farewell() })
}

// DropLine says that the line to a peer has failed.
func DropLine(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.Drop(f.Int("the peer")) })
}

// EndTransfer follows the transfer on the line to a peer.
func EndTransfer(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		return b.EndTransfer(f.Int("the peer"), readStream(&f))
	})
}

// FastCheckLines returns ep.Buffer's MustAbort and Lines in JSON, or null once the buffer is closed. Daemon threads call
// it and the next, which could not take the GIL back while the interpreter exits.
func FastCheckLines(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error {
		buffer, ok := buffers.Load(f.Int("the buffer"))
		if !ok {
			return returnJSON(&f, nil)
		}
		aborts := buffer.(*ep.Buffer).MustAbort()
		dropped, slow := buffer.(*ep.Buffer).Lines()
		return returnJSON(&f, []any{aborts, append([]int{}, dropped...), append([]int{}, slow...)})
	})
}

// FastExcuse gives a peer that is itself held up more time.
func FastExcuse(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { b.Excuse(f.Int("the peer")); return nil })
}
