package protocol

import (
	"fmt"
	"time"

	"moego/pkg/peer"
	"moego/pkg/tensor"
)

// WaitStatus is the twin of WaitStatus in deadline.cuh: why a wait ends without its signal.
type WaitStatus uint64

// The statuses.
const (
	KeepWaiting      WaitStatus = iota
	AbortedElsewhere            // another wait has given up
	Gone                        // the rank's process or buffer has, or it has given up itself
	NoHeader                    // its header did not come, which may be another rank's fault
	Late
)

// Left is the notice of a rank that will send nothing more.
const Left = 1

// HeldUpIn is the notice of a rank that is still waiting for another in some call.
func HeldUpIn(call uint64) uint32 { return uint32(call)<<2 | 2 }

// MissingRanksError says that a call gave up waiting for some ranks.
type MissingRanksError struct {
	Ranks []int // empty if a transfer stopped halfway, which does not show whose fault it was
	Dead  []int // those of them whose processes are known to have ended
	Cause error // of a transfer's failure, if that is how it showed

	haveGone bool
	timeout  time.Duration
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
	case e.haveGone:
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

// HasEnded says that a rank's process has.
func (f *Faults) HasEnded(rank int) bool { return peer.Absence(f.Absences[rank].Load()) >= peer.Ended }

// HasEndedBusy says that it had work left.
func (f *Faults) HasEndedBusy(rank int) bool {
	return peer.Absence(f.Absences[rank].Load()) == peer.Ended
}

// RanksWhere lists some ranks, of all that there can be.
func RanksWhere(holds func(rank int) bool) (ranks []int) {
	for rank := range MaxRanks {
		if holds(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Missing blames the likeliest cause. Ranks that have given up did so because of another.
func (f *Faults) Missing(config *Config) *MissingRanksError {
	found := func(wanted WaitStatus) func(int) bool {
		return func(rank int) bool { return rank != config.Rank && WaitStatus(f.WaitStatuses[rank].Load()) == wanted }
	}
	e := &MissingRanksError{Dead: RanksWhere(f.HasEnded), timeout: config.Timeout}
	e.Ranks = RanksWhere(func(rank int) bool { return f.HasEnded(rank) || found(Late)(rank) })
	if e.Ranks == nil {
		e.Ranks = RanksWhere(found(NoHeader))
	}
	if e.Ranks == nil {
		e.Ranks = RanksWhere(found(Gone))
		e.haveGone = e.Ranks != nil
	}
	return e
}
