package cuda

// #cgo noescape driver_stream_sms
// #cgo nocallback driver_stream_sms
// #include "driver.h"
import "C"

// Stream is a stream of the current device. Zero is the default stream.
type Stream uintptr

// Capture identifies the graph capture that the stream is part of. It is 0 outside one.
func (s Stream) Capture() (uint64, error) {
	var status C.int
	var id C.uint64_t
	err := check("asking about graph capture", C.driver_cuStreamGetCaptureInfo_v2(C.Handle(s), &status, &id, nil, nil, nil))
	if err != nil || status == 0 {
		return 0, err
	}
	return uint64(id) + 1, nil
}

// SMs returns those of the stream's green context, or 0 for an ordinary stream, which has the whole device. It queues
// nothing, so it may be asked during a graph capture.
func (s Stream) SMs() (int, error) {
	var sms C.uint
	err := check("asking for a stream's SMs", C.driver_stream_sms(C.Handle(s), &sms))
	return int(sms), err
}

// IsIdle says whether the work that the stream has queued has ended, and reports its failure. It does not wait.
func (s Stream) IsIdle() (bool, error) {
	const notReady = 600
	if status := C.driver_cuStreamQuery(C.Handle(s)); status != notReady {
		return true, check("waiting for the GPU", status)
	}
	return false, nil
}

// Follow makes the stream wait for what another has queued so far.
// Across the edge of a graph capture it does nothing: there the order is set by whoever replays the graph.
func (s Stream) Follow(earlier Stream) error {
	if s == earlier {
		return nil
	}
	ours, err := s.Capture()
	if err != nil {
		return err
	}
	if theirs, err := earlier.Capture(); err != nil || ours != theirs {
		return err
	}
	return s.Wait(earlier)
}

// Wait makes the stream wait for what another has queued so far, and so join its graph capture if it has one.
func (s Stream) Wait(earlier Stream) error {
	const disableTiming = 2
	var event C.Handle
	if err := check("creating an event", C.driver_cuEventCreate(&event, disableTiming)); err != nil {
		return err
	}
	return check("ordering two streams",
		C.driver_cuEventRecord(event, C.Handle(earlier)),
		C.driver_cuStreamWaitEvent(C.Handle(s), event, 0),
		C.driver_cuEventDestroy_v2(event))
}
