// Package survey gathers what `moego info` prints.
package survey

import (
	"fmt"
	"runtime"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/jit"
	"moego/pkg/topology"
)

// Finding is a fact, or the reason that it could not be had.
type Finding struct{ Value, Problem string }

// GPU describes one visible GPU.
type GPU struct {
	*cuda.Device
	NVLinks  int
	Links    []topology.Link // to each visible GPU
	Portable bool            // it runs the portable kernels, and none of Hopper's own
	Problem  string          // why moego cannot use it
}

// Survey describes the machine.
type Survey struct {
	Go, Cache           string
	Threads             int
	AVX2                bool
	CUDA, Driver, NVRTC Finding
	GPUs                []GPU
}

func found(value string, err error) Finding {
	if err != nil {
		return Finding{Problem: err.Error()}
	}
	return Finding{Value: value}
}

func describeCompiler() (string, error) {
	compiler, err := jit.OpenCompiler()
	if err != nil {
		return "", err
	}
	text := fmt.Sprintf("%d.%d at %s", compiler.Major, compiler.Minor, compiler.Path)
	if compiler.Major*100+compiler.Minor < 1209 {
		text += " (12.9 and later schedule the GEMM better: MOEGO_NVRTC can name one)"
	}
	return text, nil
}

// Take looks at the machine. It creates no CUDA context.
func Take() Survey {
	driver, err := cuda.Open()
	s := Survey{
		Go: runtime.Version(), Cache: jit.CacheFolder(), Threads: runtime.GOMAXPROCS(0), AVX2: cpu.UsesAVX2(),
		CUDA: found(driver.Version, err), Driver: found(topology.DriverVersion()), NVRTC: found(describeCompiler()),
		GPUs: []GPU{},
	}
	for ordinal := range driver.Devices {
		device, err := cuda.Get(ordinal)
		if err != nil {
			s.CUDA = found("", err)
			break
		}
		s.GPUs = append(s.GPUs, GPU{
			Device: device, NVLinks: topology.ActiveNVLinks(device.UUID),
			Portable: device.Arch != jit.Hopper, Problem: found("", jit.Supports(device)).Problem,
		})
	}
	for i := range s.GPUs {
		for _, other := range s.GPUs {
			s.GPUs[i].Links = append(s.GPUs[i].Links, topology.Between(s.GPUs[i].UUID, other.UUID))
		}
	}
	return s
}
