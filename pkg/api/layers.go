package api

import (
	"moego/pkg/ep"
	"moego/pkg/frame"
)

// BeginPass takes the layer's number, or None if the ranks do not number their layers.
func BeginPass(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		var caller ep.Caller
		if f.SkipNone() {
			f.Bool("whether the pass is backward") // which only a numbered layer tells its peers
		} else {
			caller = ep.CallerOf(f.Int("the layer"), f.Bool("whether the pass is backward"))
		}
		if f.Err() != nil {
			return f.Err()
		}
		return b.BeginPass(caller)
	})
}

// EndPass returns the message of an earlier call's fault, or None.
func EndPass(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		if fault := b.EndPass(); fault != nil {
			f.ReturnText(fault.Error())
		}
		return nil
	})
}

// MostTokens returns ep.Buffer.MostTokens.
func MostTokens(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		most, err := b.MostTokens()
		f.Return(most)
		return err
	})
}

// BufferIsBroken returns ep.Buffer.IsBroken.
func BufferIsBroken(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		broken, err := b.IsBroken()
		f.ReturnBool(broken)
		return err
	})
}

// StopWaiting calls ep.Buffer.StopWaiting.
func StopWaiting(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.StopWaiting() })
}

// ForgetFaults calls ep.Buffer.ForgetFaults.
func ForgetFaults(address int64) int64 {
	return serveBuffer(address, func(_ frame.Frame, b *ep.Buffer) error { return b.ForgetFaults() })
}
