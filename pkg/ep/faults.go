package ep

import (
	"cmp"
	"errors"
	"fmt"

	"moego/pkg/peer"
)

// Fault reports, once, what an earlier call found wrong on a GPU. It does not wait for calls that are still queued.
// A *MissingRanksError is reported until the buffer's memory has been zeroed.
func (b *Buffer) Fault() error { return b.locked(b.fault) }

func (b *Buffer) fault() error {
	faults := b.device.Faults()
	if err := b.earlier; err != nil {
		b.earlier = nil
		faults.BadExpert.Store(0) // a layout and its dispatch would each report the same id
		faults.BadExpertRank.CompareAndSwap(uint64(b.Rank+1), 0)
		return err
	}
	var err error
	if faults.Lost() {
		reset, readErr := b.backend.HasBeenReset(b.stream) // which also lets the other waits end
		if b.lost == nil {
			err = b.takeFault()
		}
		if !reset {
			return cmp.Or(readErr, b.lost)
		}
		b.lost = nil
		faults.ForgetTimeout()
	}
	if err == nil {
		err = b.takeFault()
	}
	if err != nil {
		return fmt.Errorf("an earlier call on this buffer failed: %w", err)
	}
	return nil
}

// currentFault is for a call that has ended on the device.
func (b *Buffer) currentFault() error {
	if b.device.Faults().Lost() {
		return b.fault()
	}
	return b.takeFault()
}

func (b *Buffer) takeFault() error {
	faults := b.device.Faults()
	if !faults.Lost() {
		return faults.Take()
	}
	if b.lost == nil {
		_ = faults.Take() // the rest follows from it
		b.watch.Poll()    // a peer may have seen a death first
		missing := faults.Missing(&b.Config)
		b.lost = missing
		if b.internode != nil {
			b.lost = b.internode.Explain(missing)
		}
		b.lost = cmp.Or(faults.UnfinishedError(), b.lost)
	}
	return b.lost
}

// forgetFaults drops what calls have found whose results nobody will read. A broken buffer stays broken.
func (b *Buffer) forgetFaults() {
	if faults := b.device.Faults(); !faults.Lost() {
		b.earlier = nil
		_ = faults.Take()
	}
}

// Status is what a buffer's calls have left behind.
type Status struct {
	IsBroken       bool // a wait has given up, so that no call can succeed
	WasInterrupted bool // a pass was, and no call has made way since
	Calls          int

	// MostTokens is the most that a rank has had in a dispatch through the rings. It knows of a peer's once the host has
	// waited for the counts, up to 32,767, and only on one island.
	MostTokens int
}

// Status returns the present one.
func (b *Buffer) Status() (s Status, err error) {
	err = b.locked(func() error {
		s = Status{b.device.Faults().Lost(), b.wasInterrupted, b.Calls(), b.mostTokens}
		return nil
	})
	return s, err
}

// StopWaiting treats every peer as gone, which ends running and later waits, except those for other islands.
func (b *Buffer) StopWaiting() error {
	return b.locked(func() error {
		for rank := range b.Ranks {
			if rank != b.Rank {
				b.device.Faults().Absences[rank].CompareAndSwap(0, uint64(peer.Closed))
			}
		}
		return nil
	})
}

type pass struct {
	caller  Caller
	earlier error
}

// InPass makes the calls of one pass through a layer. They post the caller, and an earlier call's fault is reported only
// after them. A pass that stopped for one would fail its peers' combine, which they learn of only in their next pass,
// and so on for ever.
func (b *Buffer) InPass(caller Caller, calls func() error) error {
	current := &pass{caller: caller}
	if err := b.locked(func() error { b.pass = current; return nil }); err != nil {
		return err
	}
	err := calls()
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.pass == current { // unless it was given up
		b.pass = nil
	}
	return cmp.Or(err, current.earlier)
}

// holdEarlierFault leaves missing ranks alone, since without them no pass can go on.
func (b *Buffer) holdEarlierFault() {
	if b.pass == nil || b.earlier == nil || b.lost != nil || errors.As(b.earlier, new(*MissingRanksError)) {
		return
	}
	b.pass.earlier, b.earlier = cmp.Or(b.pass.earlier, b.earlier), nil
}

// holdFaultsOfEarlierCalls follows totals that show that the current call has no fault, so that any is an earlier one's.
func (b *Buffer) holdFaultsOfEarlierCalls() {
	if b.pass != nil && b.earlier == nil && !b.device.Faults().Lost() {
		b.earlier = b.fault()
		b.holdEarlierFault()
	}
}
