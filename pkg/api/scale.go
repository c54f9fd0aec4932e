package api

import (
	"moego/pkg/frame"
	"moego/pkg/scale"
)

// FastMNMajorStrides returns the strides that scales have in the MN-major TMA-aligned layout.
func FastMNMajorStrides(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error {
		sf := f.Tensor("sf")
		if f.Err() != nil {
			return f.Err()
		}
		strides, err := scale.MNMajorStrides(&sf)
		f.Return(strides...)
		return err
	})
}
