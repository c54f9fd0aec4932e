package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Parallel runs task(0) to task(count-1) on the available cores, and returns when all have ended.
func Parallel(count int, task func(index int)) {
	var next atomic.Int64
	work := func() {
		for index := int(next.Add(1)) - 1; index < count; index = int(next.Add(1)) - 1 {
			task(index)
		}
	}
	var helpers sync.WaitGroup
	for range min(count, runtime.GOMAXPROCS(0)) - 1 {
		helpers.Go(work)
	}
	work()
	helpers.Wait()
}
