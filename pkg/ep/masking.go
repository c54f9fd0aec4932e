package ep

import (
	"errors"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// maskEdit masks or unmasks a range of ranks, or reads the mask.
type maskEdit struct {
	status     tensor.View // if present, it gets a copy, and nothing changes
	first, end int
	masks      bool
}

// Mask has later low-latency calls leave a rank out, or take it in again. Like the two below, it is local.
func (b *Buffer) Mask(rank int, masks bool, stream cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Range("rank_to_mask", rank, 0, b.Ranks-1)
	return b.editMask(&c, &maskEdit{first: rank, end: rank + 1, masks: masks}, stream)
}

// UnmaskAll takes every rank in again.
func (b *Buffer) UnmaskAll(stream cuda.Stream) error {
	return b.editMask(&tensor.Check{}, &maskEdit{end: b.Ranks}, stream)
}

// ReadMask writes 1 for each rank that is masked, and 0 for the others.
func (b *Buffer) ReadMask(status *tensor.View, stream cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Dense(status, tensor.Int32, b.Ranks)
	return b.editMask(&c, &maskEdit{status: *status, end: b.Ranks}, stream)
}

func (b *Buffer) editMask(c *tensor.Check, edit *maskEdit, stream cuda.Stream) error {
	if !b.Shrinks {
		return errors.New("the buffer was built with enable_shrink=False, but this call needs it to be True")
	}
	if c.Err != nil {
		return c.Err
	}
	return b.locked(func() error {
		if b.pending && !edit.status.Present() {
			return errors.New("the previous call must receive before the mask changes")
		}
		return b.backend.editMask(edit, stream)
	})
}

// leavesOutRanks says whether a call heeds the mask. Normal mode needs every rank.
func (c *call) leavesOutRanks(config *Config) bool {
	return config.Shrinks && !c.kind.isNormal() && !c.refusesNormal
}
