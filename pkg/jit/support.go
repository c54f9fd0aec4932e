package jit

import (
	"fmt"
	"slices"

	"moego/pkg/cuda"
)

// The architecture that has kernels of its own, and the one that portable kernels start from.
const (
	Hopper = 90
	Ampere = 80
)

// Supports explains why moego cannot use a GPU, or returns nil. Any but Hopper runs only the portable programs.
func Supports(device *cuda.Device) error {
	if err := (Program{Portable: true}).RunsOn(device); err != nil {
		return err
	}
	compiler, err := OpenCompiler()
	if err != nil {
		return err
	}
	return compiler.Targets(device.RealArch)
}

// RunsOn explains why the program is not for a GPU, or returns nil.
func (p Program) RunsOn(device *cuda.Device) error {
	var rule string
	switch {
	case device.Arch < Ampere:
		rule = fmt.Sprintf("moego needs SM%d (A100) or later; CPU tensors work anywhere", Ampere)
	case !p.Portable && device.Arch != Hopper:
		rule = fmt.Sprintf("%s needs Hopper (SM%d)", p.File, Hopper)
	default:
		return nil
	}
	state := fmt.Sprintf("is SM%d", device.Arch)
	if device.Arch != device.RealArch {
		state = fmt.Sprintf("poses as SM%d under MOEGO_PORTABLE", device.Arch)
	}
	return fmt.Errorf("cuda:%d (%s) %s, but %s", device.Ordinal, device.Name, state, rule)
}

// Targets explains that the compiler does not know an architecture, or returns nil.
func (c *Compiler) Targets(arch int) error {
	if slices.Contains(c.Archs, arch) {
		return nil
	}
	return fmt.Errorf("NVRTC %d.%d at %s cannot compile for SM%d: install a PyTorch built for a later CUDA, "+
		"or set MOEGO_NVRTC to a later library's path", c.Major, c.Minor, c.Path, arch)
}
