// Package env reads environment variables as they are now.
package env

// #include <stdlib.h>
import "C"

import "unsafe"

// Get returns a variable's value, or "" if it is unset.
// In a shared library os.Getenv sees only the values that the process started with, not what Python has set since.
func Get(name string) string {
	key := C.CString(name)
	defer C.free(unsafe.Pointer(key))
	return C.GoString(C.getenv(key))
}
