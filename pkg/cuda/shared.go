package cuda

// #include "driver.h"
import "C"

import (
	"errors"
	"os"
	"syscall"
)

// SharedMemory is one process's mapping of GPU memory that others can map too. The memory lasts until the last mapping
// and the last descriptor have gone, whichever process allocated it.
// https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__VA.html
type SharedMemory struct {
	Address Memory
	Bytes   int // a multiple of the driver's granularity
	handle  C.uint64_t
}

const posixDescriptor = 1 // CUmemAllocationHandleType

func (d *Device) location() C.MemoryLocation {
	const onDevice = 1 // CUmemLocationType
	return C.MemoryLocation{kind: onDevice, id: C.int(d.Ordinal)}
}

// AllocateShared returns at least so many zeroed bytes.
func (d *Device) AllocateShared(bytes int) (*SharedMemory, error) {
	const pinned, minimum = 1, 0    // CUmemAllocationType, CUmemAllocationGranularity_flags
	const supportsDescriptors = 103 // CUdevice_attribute
	var canExport C.int
	if err := check("describing a GPU", C.driver_cuDeviceGetAttribute(&canExport, supportsDescriptors, C.int(d.Ordinal))); err != nil {
		return nil, err
	}
	properties := C.AllocationProperties{kind: pinned, location: d.location()}
	if canExport != 0 { // or else only Export fails
		properties.handle_types = posixDescriptor
	}
	var unit C.size_t
	if err := check("asking for the granularity of GPU memory", C.driver_cuMemGetAllocationGranularity(&unit, &properties, minimum)); err != nil {
		return nil, err
	}
	rounded := (C.size_t(bytes) + unit - 1) / unit * unit
	var handle C.uint64_t
	if status := C.driver_cuMemCreate(&handle, rounded, &properties, 0); status != 0 {
		return nil, allocationError(bytes, status)
	}
	memory, err := d.mapHandle(handle, rounded)
	if err != nil {
		return nil, err
	}
	if err := memory.Address.Zero(memory.Bytes); err != nil {
		return nil, errors.Join(err, memory.Release())
	}
	return memory, nil
}

// Import maps what another process has exported, given its Bytes. The file may be closed afterwards.
func (d *Device) Import(file *os.File, bytes int) (*SharedMemory, error) {
	var handle C.uint64_t
	if err := check("importing GPU memory", C.driver_cuMemImportFromShareableHandle(&handle, C.Handle(file.Fd()), posixDescriptor)); err != nil {
		return nil, err
	}
	return d.mapHandle(handle, C.size_t(bytes))
}

// mapHandle releases the handle if it fails.
func (d *Device) mapHandle(handle C.uint64_t, bytes C.size_t) (*SharedMemory, error) {
	var address C.uint64_t
	if err := check("reserving GPU addresses", C.driver_cuMemAddressReserve(&address, bytes, 0, 0, 0)); err != nil {
		C.driver_cuMemRelease(handle)
		return nil, err
	}
	if err := check("mapping GPU memory", C.driver_cuMemMap(address, bytes, 0, handle, 0)); err != nil {
		C.driver_cuMemAddressFree(address, bytes)
		C.driver_cuMemRelease(handle)
		return nil, err
	}
	memory := &SharedMemory{Address: Memory(address), Bytes: int(bytes), handle: handle}
	if err := memory.Allow(d); err != nil {
		return nil, errors.Join(err, memory.Release())
	}
	return memory, nil
}

// Allow lets a device read and write through this mapping, besides those that already may.
func (m *SharedMemory) Allow(d *Device) error {
	const readAndWrite = 3 // CUmemAccess_flags
	access := C.MemoryAccess{location: d.location(), flags: readAndWrite}
	return check("getting access to GPU memory", C.driver_cuMemSetAccess(C.uint64_t(m.Address), C.size_t(m.Bytes), &access, 1))
}

// Export returns a file for Import, which keeps the memory allocated until it is closed.
func (m *SharedMemory) Export() (*os.File, error) {
	var descriptor C.int
	if err := check("exporting GPU memory", C.driver_cuMemExportToShareableHandle(&descriptor, m.handle, posixDescriptor, 0)); err != nil {
		return nil, err
	}
	syscall.CloseOnExec(int(descriptor))
	return os.NewFile(uintptr(descriptor), "GPU memory"), nil
}

// Release ends this mapping. Unlike Free it does not wait for the device, so no queued work may use the mapping.
func (m *SharedMemory) Release() error {
	return check("unmapping GPU memory",
		C.driver_cuMemUnmap(C.uint64_t(m.Address), C.size_t(m.Bytes)),
		C.driver_cuMemAddressFree(C.uint64_t(m.Address), C.size_t(m.Bytes)),
		C.driver_cuMemRelease(m.handle))
}
