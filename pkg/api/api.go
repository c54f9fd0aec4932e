// Package api has the entry points that gopy wraps. Each takes the address of a call frame and returns its status.
// Those named Fast* keep the GIL, so they must never wait; the others release it. A launch does wait once the GPU's
// queue is full, so while a buffer is connected to other hosts, Fast* entries that are given a tensor release it too.
package api

//go:generate go run moego/tools/stubgen

import (
	"encoding/json"

	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/jit"
	"moego/pkg/restride"
	"moego/pkg/survey"
	"moego/pkg/tensor"
)

// SuggestCompiler names the NVRTC library that Python found.
func SuggestCompiler(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Path string }) (frame.None, error) {
		jit.SuggestCompiler(a.Path)
		return frame.None{}, nil
	})
}

type copyArguments struct {
	Source tensor.View `name:"the source"`
	Target tensor.View `name:"the target"`
	Stream frame.CurrentStream
}

// Copy copies a matrix, or a stack of them, to one with other strides.
func Copy(address int64) int64 {
	return frame.Serve(address, func(a *copyArguments) (frame.None, error) {
		return frame.None{}, restride.Copy(a.Source, a.Target, cuda.Stream(a.Stream))
	})
}

// FastTypeName returns PyTorch's name for the dtype of a description.
func FastTypeName(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Dtype tensor.DType }) (string, error) { return a.Dtype.String(), nil })
}

// Survey describes this machine, in JSON.
func Survey(address int64) int64 {
	return frame.Serve(address, func(*struct{}) (string, error) { return asJSON(survey.Take()) })
}

func asJSON(value any) (string, error) {
	text, err := json.Marshal(value)
	return string(text), err
}

// fromOptionalJSON leaves the target as it is if there is no text.
func fromOptionalJSON(text frame.Optional[string], target any) error {
	if !text.Present {
		return nil
	}
	return json.Unmarshal([]byte(text.Value), target)
}
