package jit

import (
	"maps"
	"sync"
	"sync/atomic"
)

// Memo keeps what was slow to make, such as loaded kernels. Reading takes no lock and allocates nothing.
type Memo[K comparable, V any] struct {
	known   atomic.Pointer[map[K]V]
	writing sync.Mutex
}

// Peek returns a value if it has been made.
func (m *Memo[K, V]) Peek(key K) (value V, ok bool) {
	if known := m.known.Load(); known != nil {
		value, ok = (*known)[key]
	}
	return value, ok
}

// Get returns a value, making it if need be. A failure is not kept.
// Threads that race may each make it, so that different kernels can compile at once; all get the same one.
func (m *Memo[K, V]) Get(key K, create func() (V, error)) (V, error) {
	if value, ok := m.Peek(key); ok {
		return value, nil
	}
	value, err := create()
	if err != nil {
		return value, err
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	if winner, ok := m.Peek(key); ok {
		return winner, nil
	}
	next := map[K]V{key: value}
	if known := m.known.Load(); known != nil {
		maps.Copy(next, *known)
	}
	m.known.Store(&next)
	return value, nil
}
