package cuda

// #cgo noescape driver_cuCtxGetCurrent
// #cgo nocallback driver_cuCtxGetCurrent
// #include "driver.h"
import "C"

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"moego/pkg/env"
)

// Properties is all that a plan may know about a GPU.
type Properties struct {
	Arch        int // 90 for Hopper
	SMs         int
	SharedBytes int  // the most that one block can have
	FP8MMA      bool // mma.sync multiplies FP8 itself, where Hopper and SM100 would convert it anew each time
}

// Posing returns what a GPU is taken for, given the value of MOEGO_PORTABLE. That is how one card tests the others' paths.
func (p Properties) Posing(setting string) (Properties, error) {
	older, known := map[string]Properties{
		"": p, "0": p, "1": {89, p.SMs, p.SharedBytes, false}, "89": {89, p.SMs, 99 << 10, true}, "80": {80, p.SMs, 163 << 10, false},
	}[setting]
	switch {
	case !known:
		return p, fmt.Errorf("MOEGO_PORTABLE is %q, but must be 0, 1, 80 or 89", setting)
	case p.Arch == 90:
		return older, nil
	}
	return p, nil
}

// Device is one GPU, used through its primary context, which is also PyTorch's.
type Device struct {
	Properties
	RealArch    int // differs from Arch only where MOEGO_PORTABLE has a Hopper GPU pose as an older one
	Ordinal     int
	Name        string
	UUID        string // in NVML's spelling
	MemoryBytes int

	context func() (C.Handle, error)
}

var devices = sync.OnceValues(func() ([]*Device, error) {
	driver, err := Open()
	all := make([]*Device, driver.Devices)
	for ordinal := 0; ordinal < len(all) && err == nil; ordinal++ {
		if all[ordinal], err = describe(C.int(ordinal)); err == nil {
			all[ordinal].Properties, err = all[ordinal].Posing(env.Get("MOEGO_PORTABLE"))
		}
	}
	return all, err
})

// Get returns a visible GPU. It creates no context.
func Get(ordinal int) (*Device, error) {
	all, err := devices()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(all) {
		return nil, fmt.Errorf("device cuda:%d does not exist: %d GPUs are visible", ordinal, len(all))
	}
	return all[ordinal], nil
}

func describe(ordinal C.int) (*Device, error) {
	const smCount, archMajor, archMinor, sharedOptIn = 16, 75, 76, 97 // CUdevice_attribute
	var (
		name                      [256]C.char
		id                        [16]byte
		memory                    C.size_t
		sms, major, minor, shared C.int
	)
	err := check("describing a GPU",
		C.driver_cuDeviceGetName(&name[0], C.int(len(name)), ordinal),
		C.driver_cuDeviceGetUuid_v2(unsafe.Pointer(&id), ordinal),
		C.driver_cuDeviceTotalMem_v2(&memory, ordinal),
		C.driver_cuDeviceGetAttribute(&sms, smCount, ordinal),
		C.driver_cuDeviceGetAttribute(&major, archMajor, ordinal),
		C.driver_cuDeviceGetAttribute(&minor, archMinor, ordinal),
		C.driver_cuDeviceGetAttribute(&shared, sharedOptIn, ordinal))
	return &Device{
		Properties:  Properties{Arch: int(major*10 + minor), SMs: int(sms), SharedBytes: int(shared), FP8MMA: major*10+minor == 89 || major >= 12},
		RealArch:    int(major*10 + minor),
		Ordinal:     int(ordinal),
		Name:        C.GoString(&name[0]),
		UUID:        fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
		MemoryBytes: int(memory),
		context: sync.OnceValues(func() (C.Handle, error) {
			var context C.Handle
			err := check("opening a CUDA context", C.driver_cuDevicePrimaryCtxRetain(&context, ordinal))
			return context, err
		}),
	}, err
}

// Do runs work with the device's context current, and leaves the thread as it found it.
func (d *Device) Do(work func() error) error {
	context, err := d.context()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var previous C.Handle
	if err := check("finding the CUDA context", C.driver_cuCtxGetCurrent(&previous)); err != nil {
		return err
	}
	if previous != context {
		if err := check("entering a CUDA context", C.driver_cuCtxSetCurrent(context)); err != nil {
			return err
		}
		defer C.driver_cuCtxSetCurrent(previous)
	}
	return work()
}

// SetUp is Do for loading and allocating, which a graph capture in progress would otherwise forbid.
func (d *Device) SetUp(work func() error) error {
	return d.Do(func() error {
		mode := C.int(2) // CU_STREAM_CAPTURE_MODE_RELAXED
		if err := check("relaxing graph capture", C.driver_cuThreadExchangeStreamCaptureMode(&mode)); err != nil {
			return err
		}
		defer C.driver_cuThreadExchangeStreamCaptureMode(&mode)
		return work()
	})
}

// Synchronize waits for all the work on the current device.
func Synchronize() error { return check("waiting for the GPU", C.driver_cuCtxSynchronize()) }
