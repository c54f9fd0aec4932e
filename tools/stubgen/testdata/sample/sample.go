// Package sample has an entry and a constant of each kind.
package sample

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/tensor"
)

type mode int32

//python:export MODE_
const (
	_ mode = iota
	lowLatency
)

const unmarked = 7

type sizes struct {
	NumSMs int
	Mode   mode
}

type outcome struct {
	Done    bool
	Name    string
	Counts  []int
	Outputs []*tensor.View
	Ticket  frame.Optional[int]
}

// Everything takes "all" types.
func Everything(address int64) int64 {
	return frame.Serve(address, func(*struct {
		X      tensor.View
		Scales tensor.View `name:"x[1]" optional:"true"`
		sizes
		Async   bool
		Limit   float64
		Expr    string
		Layer   frame.Optional[int]
		Stream  cuda.Stream
		Current frame.CurrentStream
		Outputs []tensor.View
	}) (outcome, error) {
		return outcome{}, nil
	})
}

func serveWithID[A, R any](address int64, entry func(*A, int) (R, error)) int64 {
	return frame.Serve(address, func(a *A) (R, error) { return entry(a, 0) })
}

func named(*sizes, int) (frame.None, error) { return frame.None{}, nil }

// Helped is served through a generic helper.
func Helped(address int64) int64 { return serveWithID(address, named) }
