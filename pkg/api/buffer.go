package api

import (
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

// onBuffer is the start of the arguments of an entry that works on a buffer.
type onBuffer struct{ BufferID int }

func (a *onBuffer) find() (*buffer, error) {
	found, ok := buffers.Load(a.BufferID)
	if !ok {
		return nil, ep.ErrClosed
	}
	return found.(*buffer), nil
}

type hasBuffer[A any] interface {
	*A
	find() (*buffer, error)
}

// serveBuffer is frame.Serve for such an entry.
func serveBuffer[A, R any, P hasBuffer[A]](address int64, entry func(*buffer, *A) (R, error)) int64 {
	return frame.Serve(address, func(a *A) (result R, err error) {
		b, err := P(a).find()
		if err != nil {
			return result, err
		}
		return entry(b, a)
	})
}

// done is the outcome of an entry that has no result.
func done(err error) (frame.None, error) { return frame.None{}, err }

// Locate returns, in JSON, where this process is as a rank on a device. An isolated rank shares memory with no other.
func Locate(address int64) int64 {
	type arguments struct {
		Device   tensor.Device
		Isolated bool
	}
	return frame.Serve(address, func(a *arguments) (string, error) {
		site, err := ep.Locate(a.Device)
		if err != nil {
			return "", err
		}
		site.Isolated = a.Isolated
		return asJSON(site)
	})
}

// FindDomain takes a rank and a JSON list of where all the ranks are. It returns the number of islands and of the ranks
// on this one, and the index of both.
func FindDomain(address int64) int64 {
	type arguments struct {
		Rank  int
		Sites string
	}
	return frame.Serve(address, func(a *arguments) (ep.Domain, error) {
		var sites []topology.Site
		if err := json.Unmarshal([]byte(a.Sites), &sites); err != nil {
			return ep.Domain{}, err
		}
		return ep.DomainOf(a.Rank, sites), nil
	})
}

type bufferArguments struct {
	Rank, Ranks    int
	Device         tensor.Device
	SlotBytes      int  `name:"num_rdma_bytes"`
	RingBytes      int  `name:"num_nvl_bytes"`
	Shrinks        bool `name:"enable_shrink"`
	Topk           int  `name:"num_topk"`
	TimeoutSeconds float64
	TransferSms    int
	Sites          string
}

// NewBuffer allocates a rank's buffer, given a JSON list of where all the ranks are. It returns the buffer's id, the size
// of a header, whether a peer shares this process and its device, and in JSON what the other ranks need from this one.
func NewBuffer(address int64) int64 {
	type built struct {
		ID, HeaderBytes     int
		SharesProcessAndGPU bool
		Offer               string
	}
	return frame.Serve(address, func(a *bufferArguments) (built, error) {
		var sites []topology.Site
		if err := json.Unmarshal([]byte(a.Sites), &sites); err != nil {
			return built{}, err
		}
		if !(a.TimeoutSeconds > 0) || math.IsInf(a.TimeoutSeconds, 0) {
			return built{}, fmt.Errorf("timeout_seconds is %v, but must be positive and finite", a.TimeoutSeconds)
		}
		const century = 3e9 // seconds, which still fit a Duration
		b, err := ep.NewBuffer(ep.Config{
			Rank: a.Rank, Ranks: a.Ranks, Device: a.Device, Bytes: a.SlotBytes, RingBytes: a.RingBytes, Shrinks: a.Shrinks, TopK: a.Topk,
			TransferSMs: a.TransferSms, Timeout: time.Duration(min(a.TimeoutSeconds, century) * float64(time.Second)),
		}, sites)
		if err != nil {
			return built{}, err
		}
		id := int(lastBufferID.Add(1))
		buffers.Store(id, &buffer{Buffer: b})
		offer, err := asJSON(b.Offer())
		return built{id, b.HeaderBytes(), topology.SharesProcessAndGPU(a.Rank, sites), offer}, err
	})
}

// AttachBuffer takes a JSON list of all the ranks' offers, and returns the transport's name.
func AttachBuffer(address int64) int64 {
	type arguments struct {
		onBuffer
		Offers string
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (string, error) {
		var offers []ep.Offer
		if err := json.Unmarshal([]byte(a.Offers), &offers); err != nil {
			return "", err
		}
		err := b.Attach(offers)
		return string(b.Transport), err
	})
}

// CheckLinks returns, in JSON, the failed links that a rank knows of once all have attached.
func CheckLinks(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (string, error) {
		failed, err := b.CheckLinks()
		if err != nil {
			return "", err
		}
		return asJSON(failed)
	})
}

// PreparePacked loads the kernels of a layer's decode path.
func PreparePacked(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (frame.None, error) { return done(b.PreparePacked()) })
}

// CloseBuffer starts to free a buffer, and returns a ticket for Await. Closing waits for the GPU, so until it has
// ended FastCheckCommunicators has to find the buffer.
func CloseBuffer(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *onBuffer) (int, error) {
		id := a.BufferID
		return inBackground(func() error {
			defer buffers.Delete(id)
			return b.Close()
		}), nil
	})
}

// BufferStatus returns an ep.Status.
func BufferStatus(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (ep.Status, error) { return b.Status() })
}

// BufferMemories returns the address and size of a rank's memory for slots, of that for rings, and of the trace of its writes.
func BufferMemories(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (ep.Memories, error) { return b.Memories() })
}

// BufferFault raises what an earlier call found wrong.
func BufferFault(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (frame.None, error) { return done(b.Fault()) })
}

// StopWaiting treats every peer as gone.
func StopWaiting(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (frame.None, error) { return done(b.StopWaiting()) })
}

// SynchronizeBuffer starts to wait for the buffer's device, and returns a ticket for Await.
func SynchronizeBuffer(address int64) int64 {
	return serveBuffer(address, func(b *buffer, _ *onBuffer) (int, error) { return inBackground(b.AwaitDevice), nil })
}

type onStream struct {
	onBuffer
	Stream cuda.Stream
}

// OrderAfterLastCall makes a stream wait for the buffer's queued work.
func OrderAfterLastCall(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *onStream) (frame.None, error) { return done(b.OrderAfterLastCall(a.Stream)) })
}

// EditMask masks or unmasks a range of ranks, or copies the mask to a tensor.
func EditMask(address int64) int64 {
	type arguments struct {
		onStream
		ep.MaskEdit
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.EditMask(&a.MaskEdit, a.Stream)) })
}
