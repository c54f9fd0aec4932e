package cuda

// #cgo noescape driver_launch
// #cgo nocallback driver_launch
// #include "driver.h"
import "C"

import "unsafe"

// Module is compiled code, loaded on one device for the life of the process.
type Module uintptr

// Kernel is an entry point of a Module. Every kernel takes one struct.
type Kernel struct {
	handle C.Handle
	// Waits says that it waits for the previous kernel itself, as a dependent launch needs. That came with Hopper.
	Waits bool
}

// LoadModule loads a cubin.
func LoadModule(cubin []byte) (Module, error) {
	var module C.Handle
	err := check("loading a kernel", C.driver_cuModuleLoadData(&module, unsafe.Pointer(&cubin[0])))
	return Module(module), err
}

// Kernel finds an entry point, and allows it sharedBytes of dynamic shared memory.
func (m Module) Kernel(name string, sharedBytes int) (Kernel, error) {
	const maxDynamicShared = 8 // CUfunction_attribute
	var function C.Handle
	terminated := append([]byte(name), 0)
	if err := check("finding "+name, C.driver_cuModuleGetFunction(&function, C.Handle(m), (*C.char)(unsafe.Pointer(&terminated[0])))); err != nil {
		return Kernel{}, err
	}
	return Kernel{handle: function}, check("reserving shared memory", C.driver_cuFuncSetAttribute(function, maxDynamicShared, C.int(sharedBytes)))
}

// Launch is the shape of one launch.
type Launch struct {
	Blocks, Threads, SharedBytes int
	ClusterBlocks                int
	Dependent                    bool // may start before the previous kernel ends, and waits for it itself
	Stream                       Stream
}

// Launch queues the kernel. The driver copies the parameter struct before it returns.
func (k Kernel) Launch(launch Launch, parameters unsafe.Pointer) error {
	var dependent C.int
	if launch.Dependent && k.Waits {
		dependent = 1
	}
	return check("launching a kernel", C.driver_launch(k.handle, C.Handle(launch.Stream), C.uint(launch.Blocks),
		C.uint(launch.Threads), C.uint(launch.SharedBytes), C.uint(launch.ClusterBlocks), dependent, (*C.char)(parameters)))
}
