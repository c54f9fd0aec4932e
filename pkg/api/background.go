package api

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"moego/pkg/frame"
)

// The driver's waits cannot be interrupted, so they run beside a caller that keeps asking whether they have ended.
var (
	outcomes   sync.Map
	lastTicket atomic.Int64
)

func inBackground(work func() error) (ticket int) {
	ticket, outcome := int(lastTicket.Add(1)), make(chan error, 1)
	outcomes.Store(ticket, outcome)
	go func() { outcome <- frame.Guard(work) }()
	return ticket
}

// Await waits a moment for a ticket's work, and says whether it has ended.
func Await(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Ticket int }) (bool, error) {
		outcome, ok := outcomes.Load(a.Ticket)
		if !ok {
			return false, errors.New("the ticket has been used")
		}
		select {
		case err := <-outcome.(chan error):
			outcomes.Delete(a.Ticket)
			return true, err
		case <-time.After(50 * time.Millisecond):
			return false, nil
		}
	})
}
