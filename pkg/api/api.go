// Package api has the entry points that gopy wraps. Each takes the address of a call frame and returns its status.
// Those named Fast* keep the GIL, so they must never wait; the others release it. A launch does wait once the GPU's
// queue is full, so while a buffer is connected to other hosts, Fast* entries that are given a tensor release it too.
package api

//go:generate go run moego/tools/stubgen

import (
	"encoding/json"

	"moego/pkg/frame"
	"moego/pkg/jit"
	"moego/pkg/restride"
	"moego/pkg/survey"
)

// SuggestCompiler names the NVRTC library that Python found.
func SuggestCompiler(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		jit.SuggestCompiler(f.Text("path"))
		return f.Err()
	})
}

// Copy copies a matrix, or a stack of them, to one with other strides.
func Copy(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		source, target := f.Tensor("the source"), f.Tensor("the target")
		if f.Err() != nil {
			return f.Err()
		}
		return restride.Copy(source, target, f.Stream())
	})
}

// Survey describes this machine, in JSON.
func Survey(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error { return returnJSON(&f, survey.Take()) })
}

func returnJSON(f *frame.Frame, value any) error {
	text, err := json.Marshal(value)
	if err == nil {
		f.ReturnText(string(text))
	}
	return err
}
