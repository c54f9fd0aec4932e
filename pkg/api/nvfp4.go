package api

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/nvfp4"
	"moego/pkg/tensor"
)

// FastCheckForNVFP4 checks the BF16 matrices that are to be cast.
func FastCheckForNVFP4(address int64) int64 {
	return frame.Serve(address, func(a *struct{ X tensor.View }) (frame.None, error) {
		_, err := nvfp4.LayoutFor(&a.X, false)
		return frame.None{}, err
	})
}

// FastCheckNVFP4 checks the data and scales that are to be cast back.
func FastCheckNVFP4(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Data, Scales tensor.View }) (frame.None, error) {
		return frame.None{}, nvfp4.CheckNarrow(&a.Data, &a.Scales)
	})
}

type nvfp4Arguments struct {
	Data, Scales, GlobalScale tensor.View
	Stream                    frame.CurrentStream
}

func (a *nvfp4Arguments) cast(direction nvfp4.Direction, wide *tensor.View) error {
	cast := nvfp4.Cast{Wide: *wide, Codes: a.Data, Scales: a.Scales, GlobalScale: a.GlobalScale}
	return cast.Run(direction, cuda.Stream(a.Stream))
}

// QuantiseNVFP4 casts BF16 matrices to NVFP4.
func QuantiseNVFP4(address int64) int64 {
	type arguments struct {
		X tensor.View
		nvfp4Arguments
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) { return frame.None{}, a.cast(nvfp4.Quantise, &a.X) })
}

// DequantiseNVFP4 casts NVFP4 matrices to BF16.
func DequantiseNVFP4(address int64) int64 {
	type arguments struct {
		nvfp4Arguments
		Result tensor.View `name:"the result"`
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		return frame.None{}, a.cast(nvfp4.Dequantise, &a.Result)
	})
}
