package ep

import (
	"cmp"
	"errors"
	"fmt"
)

// Caller says which of the layers that share a buffer a call is for, and which pass. It is part of the signature, so
// that tokens never reach another layer's experts. Zero is a call that no layer makes.
type Caller uint16

// maxLayers keeps a Caller below invalidDispatchID, whose field of the signature it shares.
const maxLayers = invalidDispatchID/2 - 1

// CallerOf names a pass of a buffer's layer. Layers are numbered from 0, in the order in which they were built.
func CallerOf(layer int, backward bool) Caller {
	return Caller(2*(layer%maxLayers+1) + int(bit(backward, 1)))
}

func (c Caller) describe() string {
	if c == 0 {
		return "used the buffer directly"
	}
	pass := "forward"
	if c%2 == 1 {
		pass = "backward"
	}
	return fmt.Sprintf("ran the %s pass of the group's layer %d", pass, c/2-1)
}

// BeginPass starts the calls of one pass through a layer. Until EndPass they post the caller, and do not report earlier
// calls' faults. A pass that stopped for one would fail its peers' combine, which they learn of only in their next
// pass, and so on for ever.
func (b *Buffer) BeginPass(caller Caller) error {
	return b.locked(func() error { b.pass = &pass{caller: caller}; return nil })
}

// EndPass returns the fault that the pass has kept quiet about, if any.
func (b *Buffer) EndPass() (fault error) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.pass != nil {
		fault = b.pass.earlier
	}
	b.pass = nil
	return fault
}

type pass struct {
	caller  Caller
	earlier error
}

// holdEarlierFault leaves missing ranks alone, since without them no pass can go on.
func (b *Buffer) holdEarlierFault() {
	if b.pass == nil || b.earlier == nil || b.lost != nil || errors.As(b.earlier, new(*MissingRanksError)) {
		return
	}
	b.pass.earlier, b.earlier = cmp.Or(b.pass.earlier, b.earlier), nil
}
