// Package cuda binds the CUDA driver, which it opens at run time. It has only the calls that moego makes.
// Calls that act on a GPU must run inside that Device's Do or SetUp.
package cuda

// #cgo LDFLAGS: -ldl
// #include "driver.h"
import "C"

import (
	"fmt"
	"runtime"
	"sync"
)

// Driver describes the installed driver.
type Driver struct {
	Version string // the newest CUDA that it supports
	Devices int
}

// Open loads and initialises the driver, once.
var Open = sync.OnceValues(func() (Driver, error) {
	runtime.LockOSThread() // the loader's message belongs to the thread
	defer runtime.UnlockOSThread()
	if message := C.driver_open(); message != nil {
		return Driver{}, fmt.Errorf("no NVIDIA driver for CUDA 12 or later is installed: %s; install one, or give the container the GPUs", C.GoString(message))
	}
	if err := check("starting CUDA", C.driver_cuInit(0)); err != nil {
		return Driver{}, err
	}
	var version, count C.int
	err := check("asking the driver about itself", C.driver_cuDriverGetVersion(&version), C.driver_cuDeviceGetCount(&count))
	return Driver{Version: fmt.Sprintf("%d.%d", version/1000, version%1000/10), Devices: int(count)}, err
})

// check turns the first failure among some statuses into an error.
func check(doing string, statuses ...C.int) error {
	for _, status := range statuses {
		if status != 0 {
			var text *C.char
			C.driver_cuGetErrorString(status, &text)
			return fmt.Errorf("%s: %s (CUDA error %d)", doing, C.GoString(text), status)
		}
	}
	return nil
}
