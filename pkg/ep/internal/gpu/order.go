package gpu

import "moego/pkg/cuda"

// callOrder has a buffer's calls run one after another, whichever streams they come on.
type callOrder struct {
	last cuda.Stream
	// A captured call queues nothing. Waiting for its stream afterwards would be a wait for unrelated work, which can be
	// that of a peer in this process that waits for us.
	lastEager cuda.Stream
}

// add notes the stream of a new call, and makes it wait for the earlier calls unless it is known to follow them.
func (o *callOrder) add(stream cuda.Stream, isOrdered bool) error {
	if stream == o.last && stream == o.lastEager { // which is usual, and needs no query of the driver
		return nil
	}
	capture, err := stream.Capture()
	next, earlier := callOrder{last: stream, lastEager: stream}, o.lastEager
	if capture != 0 {
		next.lastEager, earlier = o.lastEager, o.last
	}
	if err == nil && !isOrdered {
		err = stream.Follow(earlier)
	}
	if err == nil {
		*o = next
	}
	return err
}
