package api

import (
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

// MaskRank masks one rank, or unmasks it.
func MaskRank(address int64) int64 {
	type arguments struct {
		onStream
		RankToMask int
		Mask       bool
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.Mask(a.RankToMask, a.Mask, a.Stream)) })
}

// UnmaskAll unmasks every rank.
func UnmaskAll(address int64) int64 {
	return serveBuffer(address, func(b *buffer, a *onStream) (frame.None, error) { return done(b.UnmaskAll(a.Stream)) })
}

// ReadMask copies the mask to a tensor.
func ReadMask(address int64) int64 {
	type arguments struct {
		onStream
		MaskStatus tensor.View
	}
	return serveBuffer(address, func(b *buffer, a *arguments) (frame.None, error) { return done(b.ReadMask(&a.MaskStatus, a.Stream)) })
}
