package api

import (
	"moego/pkg/frame"
	"moego/pkg/nvfp4"
)

// FastCheckForNVFP4 checks the BF16 matrices that are to be cast.
func FastCheckForNVFP4(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		wide := f.Tensor("x")
		if f.Err() != nil {
			return f.Err()
		}
		_, err := nvfp4.LayoutFor(&wide, false)
		return err
	})
}

// FastCheckNVFP4 checks the data and scales that are to be cast back.
func FastCheckNVFP4(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		codes, scales := f.Tensor("data"), f.Tensor("scales")
		if f.Err() != nil {
			return f.Err()
		}
		return nvfp4.CheckNarrow(&codes, &scales)
	})
}

// CastNVFP4 quantises or dequantises.
func CastNVFP4(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		direction := nvfp4.Direction(f.Int("the direction"))
		cast := nvfp4.Cast{
			Wide:  f.Tensor([...]string{nvfp4.Quantise: "x", nvfp4.Dequantise: "the result"}[direction]),
			Codes: f.Tensor("data"), Scales: f.Tensor("scales"), GlobalScale: f.Tensor("global_scale"),
		}
		if f.Err() != nil {
			return f.Err()
		}
		return cast.Run(direction, f.Stream())
	})
}
