// Package fault carries what only a kernel can see, such as a bad value inside a tensor, to the next call on its device.
// The kernel stays in bounds and writes one word of mapped host memory, so a healthy call needs no sync.
package fault

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/jit"
)

// Kind is one sort of fault.
type Kind int

// Describe words a fault from the index and value that record_fault was given.
type Describe func(index int, value uint32) error

var kinds []Describe

// Define adds a kind. Call it only to initialise a package variable.
func Define(describe Describe) Kind {
	kinds = append(kinds, describe)
	return Kind(len(kinds) - 1)
}

// Err is the fault's error, for a CPU kernel, which can report it at once.
func (k Kind) Err(index int, value uint32) error { return kinds[k](index, value) }

// Record is one device's faults: a word for each kind.
type Record [32]atomic.Uint64

var records jit.Memo[int, *Record]

// RecordOf returns a device's record, allocating it at the first call.
func RecordOf(device *cuda.Device) (*Record, error) {
	return records.Get(device.Ordinal, func() (record *Record, err error) {
		err = device.SetUp(func() (err error) {
			record, err = cuda.AllocateMapped[Record]()
			return err
		})
		return record, err
	})
}

// Address is where a kernel records a fault of this kind.
func (r *Record) Address(kind Kind) uint64 { return uint64(uintptr(unsafe.Pointer(&r[kind]))) }

// AddressOn is Address in the record of the device with that ordinal.
func (k Kind) AddressOn(ordinal int) (uint64, error) {
	device, err := cuda.Get(ordinal)
	if err != nil {
		return 0, err
	}
	record, err := RecordOf(device)
	if err != nil {
		return 0, err
	}
	return record.Address(k), nil
}

// Take reports, once, a fault that an earlier kernel has recorded. A call that gets one must not launch.
func (r *Record) Take() error {
	for kind := range kinds {
		if r[kind].Load() == 0 {
			continue
		}
		if word := r[kind].Swap(0); word != 0 {
			return fmt.Errorf("an earlier call on this GPU went wrong, and this one has not run: %w",
				Kind(kind).Err(int(word>>32)-1, uint32(word)))
		}
	}
	return nil
}
