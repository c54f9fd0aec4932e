package api

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/frame"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

// Python knows a buffer by an id, which is never used again.
var (
	buffers      sync.Map
	lastBufferID atomic.Int64
)

// serveBuffer is frame.Serve for an entry whose first argument is a buffer's id.
func serveBuffer(address int64, entry func(frame.Frame, *ep.Buffer) error) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		buffer, ok := buffers.Load(f.Int("the buffer"))
		if !ok {
			return ep.ErrClosed
		}
		return entry(f, buffer.(*ep.Buffer))
	})
}

// Locate returns, in JSON, where this process is as a rank on a device.
func Locate(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		site, err := ep.Locate(tensor.Device(f.Int("device")))
		if err != nil {
			return err
		}
		return returnJSON(&f, site)
	})
}

// NewBuffer allocates a rank's buffer, given a JSON list of where all the ranks are. It returns the buffer's id, the
// number of islands, the size of a header and ep.Buffer.RoutingSizes.
func NewBuffer(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		config := ep.Config{
			Rank: f.Int("the rank"), Ranks: f.Int("the number of ranks"),
			Device: tensor.Device(f.Int("device")), Bytes: f.Int("num_rdma_bytes"), RingBytes: f.Int("num_nvl_bytes"),
			Shrinks: f.Bool("enable_shrink"), TopK: f.Int("num_topk"),
		}
		var sites []topology.Site
		seconds, located := f.Float("timeout_seconds"), f.Text("the sites")
		if err := cmp.Or(f.Err(), json.Unmarshal([]byte(located), &sites)); err != nil {
			return err
		}
		if !(seconds > 0) || math.IsInf(seconds, 0) {
			return fmt.Errorf("timeout_seconds is %v, but must be positive and finite", seconds)
		}
		const century = 3e9 // seconds, which still fit a Duration
		config.Timeout = time.Duration(min(seconds, century) * float64(time.Second))
		buffer, err := ep.NewBuffer(config, sites)
		if err != nil {
			return err
		}
		id := int(lastBufferID.Add(1))
		buffers.Store(id, buffer)
		places, counts := buffer.RoutingSizes()
		f.Return(id, buffer.Islands(), buffer.HeaderBytes(), places, counts)
		return nil
	})
}

// BufferOffer returns, in JSON, what the other ranks need from this one.
func BufferOffer(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return returnJSON(&f, b.Offer()) })
}

// AttachBuffer takes a JSON list of all the ranks' offers, and returns the transport's name.
func AttachBuffer(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		var offers []ep.Offer
		if err := json.Unmarshal([]byte(f.Text("offers")), &offers); err != nil {
			return err
		}
		if err := b.Attach(offers); err != nil {
			return err
		}
		f.ReturnText(string(b.Transport))
		return nil
	})
}

// CloseBuffer starts to free a buffer, and returns a ticket for Await. Closing waits for the GPU, so until it has
// ended FastCheckCommunicators has to find the buffer.
func CloseBuffer(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		id := f.Int("the buffer")
		buffer, ok := buffers.Load(id)
		if !ok {
			return ep.ErrClosed
		}
		f.Return(inBackground(func() error {
			defer buffers.Delete(id)
			return buffer.(*ep.Buffer).Close()
		}))
		return nil
	})
}

// BufferStarts returns ep.Buffer.Starts.
func BufferStarts(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		starts, err := b.Starts()
		f.Return(starts)
		return err
	})
}

// BufferCalls returns ep.Buffer.Calls.
func BufferCalls(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		calls, err := b.Calls()
		f.Return(calls)
		return err
	})
}

// BufferMemory returns the address and size of a rank's memory for one mode.
func BufferMemory(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		start, bytes, err := b.Memory(f.Bool("use_rdma_buffer"))
		f.Return(int(start), bytes)
		return err
	})
}

// BufferFault raises what an earlier call found wrong.
func BufferFault(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.Fault() })
}

// SynchronizeBuffer starts to wait for the buffer's device, and returns a ticket for Await.
func SynchronizeBuffer(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		f.Return(inBackground(b.AwaitDevice))
		return nil
	})
}

// OrderAfterLastCall makes a stream wait for the buffer's queued work.
func OrderAfterLastCall(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.OrderAfterLastCall(readStream(&f)) })
}

// readStream reads a stream's handle, or None for the current stream of the call's tensors.
func readStream(f *frame.Frame) cuda.Stream {
	if f.SkipNone() {
		return f.Stream()
	}
	return cuda.Stream(f.Int("the stream"))
}
