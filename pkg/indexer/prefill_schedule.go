package indexer

import (
	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// PrefillSchedule is the schedule of an unpaged call, made ahead so that calls with the same bounds need not each make it.
// Positions is as in Schedule, but flat.
type PrefillSchedule struct {
	Starts, Ends tensor.View
	Keys, Heads  int
	Positions    tensor.View
}

func (s *PrefillSchedule) check() tensor.Check {
	c := tensor.CheckOn(s.Starts.Device, s.Starts.Name)
	c.Shape(&s.Starts, tensor.Int32, s.Starts.Size(-1))
	c.Shape(&s.Ends, tensor.Int32, s.Starts.Size(-1))
	c.Range("the size of cu_seq_len_k_start", s.Starts.Size(-1), 0, maxRows)
	c.Range("num_kv_tokens", s.Keys, 0, maxKeys)
	checkHeads(&c, "num_heads", s.Heads)
	return c
}

// layout suits the kernel for FP8. The CPU shares out its work as it goes, so one share does for it.
func (s *PrefillSchedule) layout(options Options) (groupTokens, size int, err error) {
	if c := s.check(); c.Err != nil {
		return 0, 0, c.Err
	}
	if s.Starts.Device == tensor.CPU {
		return taskTokens, flatSize(1), nil
	}
	device, err := cuda.Get(int(s.Starts.Device))
	if err != nil {
		return 0, 0, err
	}
	return fp8PrefillKernel(s.Heads, device.Arch).groupTokens(), flatSize(options.smsOf(device.Properties)), nil
}

func flatSize(shares int) int { return 2 * (shares + 1) }

// Size checks all but Positions, and returns the size that it must have.
func (s *PrefillSchedule) Size(options Options) (int, error) {
	_, size, err := s.layout(options)
	return size, err
}

// Write fills Positions.
func (s *PrefillSchedule) Write(options Options) error {
	groupTokens, size, err := s.layout(options)
	if err != nil {
		return err
	}
	c := s.check()
	c.Dense(&s.Positions, tensor.Int32, size)
	if c.Err != nil {
		return c.Err
	}
	r := rowsOfBounds(&s.Starts, &s.Ends, groupTokens, s.Keys, s.Keys)
	return writeSchedule(&r, &s.Positions, options)
}

// adoptHint makes the hint the call's schedule, unless it was made for another number of SMs or size of group.
func (p *Problem) adoptHint(gpu cuda.Properties, options Options) bool {
	if !p.Hint.Present() || p.Hint.Count() != flatSize(options.smsOf(gpu)) {
		return false
	}
	if p.kernelFor(gpu.Arch).groupTokens() != fp8PrefillKernel(p.heads(), gpu.Arch).groupTokens() {
		return false
	}
	p.Schedule = p.Hint
	return true
}
