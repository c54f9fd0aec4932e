package tensor

import "fmt"

// Device is where a tensor lives: a CUDA ordinal, or CPU.
type Device int

// Devices other than CUDA's.
const (
	CPU         Device = -1
	Unsupported Device = -2
)

// DeviceOf converts DLPack's description of a device.
func DeviceOf(kind, index int) Device {
	const cpu, cuda, pinned = 1, 2, 3
	switch kind {
	case cpu, pinned:
		return CPU
	case cuda:
		return Device(index)
	}
	return Unsupported
}

// String gives PyTorch's name for the device.
func (d Device) String() string {
	switch d {
	case CPU:
		return "cpu"
	case Unsupported:
		return "a device that is neither cpu nor cuda"
	}
	return fmt.Sprintf("cuda:%d", int(d))
}
