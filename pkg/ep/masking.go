package ep

import (
	"errors"

	"moego/pkg/cuda"
	"moego/pkg/ep/internal/protocol"
	"moego/pkg/tensor"
)

// Mask has later calls through slots leave a rank out, or take it in again. Like the two below, it is local.
func (b *Buffer) Mask(rank int, masks bool, stream cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Range("rank_to_mask", rank, 0, b.Ranks-1)
	return b.editMask(&c, &protocol.MaskEdit{First: rank, End: rank + 1, Masks: masks}, stream)
}

// UnmaskAll takes every rank in again.
func (b *Buffer) UnmaskAll(stream cuda.Stream) error {
	return b.editMask(&tensor.Check{}, &protocol.MaskEdit{End: b.Ranks}, stream)
}

// ReadMask writes 1 for each rank that is masked, and 0 for the others.
func (b *Buffer) ReadMask(status *tensor.View, stream cuda.Stream) error {
	c := tensor.CheckOn(b.Device, "the buffer")
	c.Dense(status, tensor.Int32, b.Ranks)
	return b.editMask(&c, &protocol.MaskEdit{Status: *status, End: b.Ranks}, stream)
}

func (b *Buffer) editMask(c *tensor.Check, edit *protocol.MaskEdit, stream cuda.Stream) error {
	if !b.Shrinks {
		return errors.New("the buffer was built with enable_shrink=False, but this call needs it to be True")
	}
	if c.Err != nil {
		return c.Err
	}
	return b.locked(func() error {
		if b.stage != idle && !edit.Status.Present() {
			return errors.New("the previous call must receive before the mask changes")
		}
		return b.backend.EditMask(edit, stream)
	})
}
