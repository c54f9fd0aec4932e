package ep

import (
	"fmt"
	"time"

	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// waitStatus is the twin of WaitStatus in deadline.cuh: why a wait ends without its signal.
type waitStatus uint64

const (
	keepWaiting      waitStatus = iota
	abortedElsewhere            // another wait has given up
	gone                        // the rank's process or buffer has, or it has given up itself
	noHeader                    // its header did not come, which may be another rank's fault
	late
)

// The notices of deadline.cuh.
const left = 1

func heldUpIn(call uint64) uint32 { return uint32(call)<<2 | 2 }

// MissingRanksError says that a call gave up waiting for some ranks.
type MissingRanksError struct {
	Ranks []int // empty if a transfer stopped halfway, which does not show whose fault it was
	Dead  []int // those of them whose processes are known to have ended
	Cause error // of a transfer's failure, if that is how it showed

	gone    bool
	timeout time.Duration
}

func (e *MissingRanksError) Error() string {
	who := "some ranks"
	if len(e.Ranks) > 0 {
		who = "ranks " + tensor.List(e.Ranks)
	}
	why := fmt.Sprintf("within the timeout of %v", e.timeout)
	switch {
	case e.Cause != nil:
		return fmt.Sprintf("a transfer between hosts failed, and %s did not answer; build a new buffer. The cause: %v", who, e.Cause)
	case e.gone:
		why = "because they have given up waiting or destroyed their buffers"
	case len(e.Dead) == len(e.Ranks) && len(e.Dead) > 0:
		why = "because their processes have ended"
	case len(e.Dead) > 0:
		why += ", and the processes of " + tensor.List(e.Dead) + " have ended"
	}
	return fmt.Sprintf("%s did not answer %s; this buffer is now out of step with its peers, so build a new one", who, why)
}

func (e *MissingRanksError) Unwrap() error { return e.Cause }

// Missing returns Ranks and Dead.
func (e *MissingRanksError) Missing() (ranks, dead []int) { return e.Ranks, e.Dead }

// StopWaiting treats every peer as gone, which ends running and later waits, except those for other islands.
func (b *Buffer) StopWaiting() error {
	return b.locked(func() error {
		for rank := range b.Ranks {
			if rank != b.Rank {
				b.backend.faults().absences[rank].CompareAndSwap(0, uint64(peer.Closed))
			}
		}
		return nil
	})
}

func (f *faults) hasEnded(rank int) bool { return peer.Absence(f.absences[rank].Load()) >= peer.Ended }

func (f *faults) hasEndedBusy(rank int) bool {
	return peer.Absence(f.absences[rank].Load()) == peer.Ended
}

func ranksWhere(holds func(rank int) bool) (ranks []int) {
	for rank := range MaxRanks {
		if holds(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// missing blames the likeliest cause. Ranks that have given up did so because of another.
func (f *faults) missing(config *Config) *MissingRanksError {
	found := func(wanted waitStatus) func(int) bool {
		return func(rank int) bool { return rank != config.Rank && waitStatus(f.waitStatuses[rank].Load()) == wanted }
	}
	e := &MissingRanksError{Dead: ranksWhere(f.hasEnded), timeout: config.Timeout}
	e.Ranks = ranksWhere(func(rank int) bool { return f.hasEnded(rank) || found(late)(rank) })
	if e.Ranks == nil {
		e.Ranks = ranksWhere(found(noHeader))
	}
	if e.Ranks == nil {
		e.Ranks = ranksWhere(found(gone))
		e.gone = e.Ranks != nil
	}
	return e
}
