package moe

import (
	"cmp"

	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// Pass is the work of one device's experts. Its client sets its inputs, and between the two methods the Data of the
// tensors that Plan describes.
type Pass interface {
	// Plan checks the inputs, and appends the outputs and the workspace.
	Plan(outputs []*tensor.View) ([]*tensor.View, error)
	Run() error
	// RunOn is collective, and takes the place of both. The inputs' ids then count the experts of all the ranks.
	RunOn(g *Group) error
}

// Run makes a whole pass, which on a GPU is only queued.
func Run(pass Pass, client ep.Client) error {
	s := steps{Group: &Group{Client: client}}
	s.runPass(pass)
	return s.err
}

// steps takes those of a pass in order. It keeps the first error, and after one the others do nothing.
type steps struct {
	*Group // only for steps that allocate or make calls
	*Options
	err error
}

func (s *steps) do(step func(*Options) error) {
	if s.err == nil {
		s.err = step(s.Options)
	}
}

// allocate takes what a plan has returned.
func (s *steps) allocate(outputs []*tensor.View, planErr error) {
	if s.err = cmp.Or(s.err, planErr); s.err == nil {
		s.err = s.Client.Serve(&ep.Request{Need: ep.NeedsOutputs, Tensors: outputs})
	}
}

func (s *steps) runPass(pass Pass) {
	s.allocate(pass.Plan(nil))
	s.do(func(*Options) error { return pass.Run() })
}

// call returns the call's outputs.
func (s *steps) call(c *ep.Call) *ep.Rows {
	s.do(func(*Options) error { return s.Buffer.Run(c, s.Client) })
	return &c.Out
}
