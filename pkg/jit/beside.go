package jit

import "sync"

// Beside runs a load while the caller compiles another program, and returns a function that waits for it. A failure is
// dropped: the caller meets it again when it needs those kernels, and can then report it.
func Beside(load func()) (wait func()) {
	var loading sync.WaitGroup
	loading.Go(func() {
		defer func() { _ = recover() }()
		load()
	})
	return loading.Wait
}
