package gpu

import "moego/pkg/cuda"

// callOrder has a buffer's calls run one after another, whichever streams they come on.
type callOrder struct {
	last cuda.Stream
	// A captured call queues nothing. Waiting for its stream afterwards would be a wait for unrelated work, which can be
	// that of a peer in this process that waits for us.
	lastEager cuda.Stream
}

// wait makes a stream wait for the earlier calls.
func (o *callOrder) wait(stream cuda.Stream) error {
	if o.isLastOfBoth(stream) {
		return nil
	}
	capture, err := stream.Capture()
	switch {
	case err != nil:
		return err
	case capture != 0:
		return stream.Follow(o.last)
	}
	return stream.Follow(o.lastEager)
}

// record notes the stream of a call that already follows the earlier ones.
func (o *callOrder) record(stream cuda.Stream) error {
	if o.isLastOfBoth(stream) {
		return nil
	}
	capture, err := stream.Capture()
	if err != nil {
		return err
	}
	o.last = stream
	if capture == 0 {
		o.lastEager = stream
	}
	return nil
}

// follow orders a new call on the stream.
func (o *callOrder) follow(stream cuda.Stream) error {
	if err := o.wait(stream); err != nil {
		return err
	}
	return o.record(stream)
}

// isLastOfBoth says that the last call and the last eager call were on this stream. That is usual, and needs no wait
// and no query of the driver.
func (o *callOrder) isLastOfBoth(stream cuda.Stream) bool {
	return stream == o.last && stream == o.lastEager
}
