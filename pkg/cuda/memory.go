package cuda

// #include "driver.h"
import "C"

import (
	"fmt"
	"unsafe"
)

// Memory is an address on a GPU.
type Memory uint64

// Allocate returns zeroed device memory.
func Allocate(bytes int) (Memory, error) {
	var address C.uint64_t
	if status := C.driver_cuMemAlloc_v2(&address, C.size_t(bytes)); status != 0 {
		return 0, allocationError(bytes, status)
	}
	if err := Memory(address).Zero(bytes); err != nil {
		C.driver_cuMemFree_v2(address)
		return 0, err
	}
	return Memory(address), nil
}

func allocationError(bytes int, status C.int) error {
	var free, total C.size_t
	C.driver_cuMemGetInfo_v2(&free, &total)
	return check(fmt.Sprintf("allocating %d bytes on a GPU with %d bytes free", bytes, free), status)
}

// Free releases what Allocate returned.
func (m Memory) Free() error {
	return check("freeing GPU memory", C.driver_cuMemFree_v2(C.uint64_t(m)))
}

// Zero clears memory, and waits until every stream can see that.
func (m Memory) Zero(bytes int) error {
	return check("zeroing GPU memory", C.driver_cuMemsetD8_v2(C.uint64_t(m), 0, C.size_t(bytes)), C.driver_cuCtxSynchronize())
}

// Store has the current device write a word, on the default stream.
func (m Memory) Store(word uint32) error {
	return check("writing GPU memory", C.driver_cuMemsetD32_v2(C.uint64_t(m), C.uint(word), 1))
}

// Load copies words to the host, once the default stream's queued work is done.
func (m Memory) Load(words []uint32) error {
	return check("copying from the GPU", C.driver_cuMemcpyDtoHAsync_v2(unsafe.Pointer(&words[0]), C.uint64_t(m), C.size_t(4*len(words)), 0))
}

// Write copies words from the host, and waits until every stream can see them.
func (m Memory) Write(words []uint64) error {
	return check("copying to the GPU",
		C.driver_cuMemcpyHtoD_v2(C.uint64_t(m), unsafe.Pointer(&words[0]), C.size_t(8*len(words))),
		C.driver_cuCtxSynchronize())
}

// Read returns a word once the stream's queued work is done. A copy to ordinary memory returns only when it has ended.
func (m Memory) Read(stream Stream) (word uint64, err error) {
	err = check("copying from the GPU", C.driver_cuMemcpyDtoHAsync_v2(unsafe.Pointer(&word), C.uint64_t(m), 8, C.Handle(stream)))
	return word, err
}

// ZeroRows queues the zeroing of rows of width bytes that start pitch bytes apart.
func (m Memory) ZeroRows(rows, width, pitch int, stream Stream) error {
	return check("zeroing GPU memory",
		C.driver_cuMemsetD2D8Async(C.uint64_t(m), C.size_t(pitch), 0, C.size_t(width), C.size_t(rows), C.Handle(stream)))
}

// AllocateMapped returns a zeroed T in host memory that kernels can write at the same address.
func AllocateMapped[T any]() (*T, error) {
	const portableAndMapped = 1 | 2
	var memory unsafe.Pointer
	var zero T
	if err := check("allocating mapped memory", C.driver_cuMemHostAlloc(&memory, C.size_t(unsafe.Sizeof(zero)), portableAndMapped)); err != nil {
		return nil, err
	}
	*(*T)(memory) = zero
	return (*T)(memory), nil
}

// FreeMapped releases what AllocateMapped returned.
func FreeMapped[T any](memory *T) error {
	return check("freeing mapped memory", C.driver_cuMemFreeHost(unsafe.Pointer(memory)))
}
