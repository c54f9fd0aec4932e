package api

import (
	"moego/pkg/ep"
	"moego/pkg/frame"
)

// MaskRank masks one rank, or unmasks it.
func MaskRank(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, rank, masks := readStream(&f), f.Int("rank_to_mask"), f.Bool("mask")
		if f.Err() != nil {
			return f.Err()
		}
		return b.Mask(rank, masks, stream)
	})
}

// UnmaskAll unmasks every rank.
func UnmaskAll(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error { return b.UnmaskAll(readStream(&f)) })
}

// ReadMask copies the mask to a tensor.
func ReadMask(address int64) int64 {
	return serveBuffer(address, func(f frame.Frame, b *ep.Buffer) error {
		stream, status := readStream(&f), f.Tensor("mask_status")
		if f.Err() != nil {
			return f.Err()
		}
		return b.ReadMask(&status, stream)
	})
}
