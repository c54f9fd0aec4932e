package peer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"
)

// Absence is why a rank will not answer. It is 0 for one that still may.
type Absence uint64

// The absences.
const (
	Closed    Absence = 1 + iota // it has closed its liveness file
	Ended                        // its process has
	EndedIdle                    // the same, with no work left undone
)

const watchPeriod = 100 * time.Millisecond

// LivenessFile shows the ranks of this host that one of them is still there. It is an open file and nothing else, so it
// disappears however the process ends, and a forked child does not keep it visible.
type LivenessFile struct {
	FileRef FileRef
	file    *os.File
}

// NewLivenessFile opens one.
func NewLivenessFile() (*LivenessFile, error) {
	file, fileRef, err := newAnonymousFile(0)
	return &LivenessFile{fileRef, file}, err
}

const busyMode, idleMode = 0o600, 0o400

// SetIdle says whether the rank has finished all the work that it has begun. It can still be read after the process's end.
func (b *LivenessFile) SetIdle(idle bool) error {
	if idle {
		return b.file.Chmod(idleMode)
	}
	return b.file.Chmod(busyMode)
}

// Close shows the other ranks that this one has gone.
func (b *LivenessFile) Close() error { return b.file.Close() }

// watched is another rank's liveness file. It is held open if that rank is another process.
type watched struct {
	FileRef
	file *os.File
}

func (s watched) release() {
	if s.file != nil {
		_ = s.file.Close() // it was only read
	}
}

func (s watched) absence() Absence {
	err := s.verify(0)
	if err == nil {
		return 0
	}
	// A process that has ended has no memory, even before its parent has waited for it.
	process, _, _ := strings.Cut(s.File, "/fd/")
	if sizes, _ := os.ReadFile(process + "/statm"); len(sizes) == 0 || sizes[0] == '0' {
		if status, err := s.file.Stat(); err == nil && status.Mode().Perm() == idleMode {
			return EndedIdle
		}
		return Ended
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errAnotherFile) {
		return Closed
	}
	return 0
}

// Watch polls other ranks' liveness files.
type Watch struct {
	report func(rank int, why Absence)
	stop   chan struct{}

	polling sync.Mutex
	open    map[int]watched
}

// NewWatch reports each rank once, when its liveness file has gone. It leaves out files that it cannot see to begin
// with, as those of another user or process namespace.
func NewWatch(fileRefs map[int]FileRef, report func(rank int, why Absence)) *Watch {
	w := &Watch{report: report, stop: make(chan struct{}), open: map[int]watched{}}
	for rank, fileRef := range fileRefs {
		if fileRef.verify(0) != nil {
			continue
		}
		livenessFile := watched{FileRef: fileRef}
		if !strings.HasPrefix(fileRef.File, fmt.Sprintf("/proc/%d/", os.Getpid())) {
			livenessFile.file, _ = os.Open(fileRef.File) // without it, an end never counts as idle
		}
		w.open[rank] = livenessFile
	}
	go func() {
		for ticks := time.Tick(watchPeriod); w.Poll(); {
			select {
			case <-ticks:
			case <-w.stop:
			}
		}
	}()
	return w
}

// Poll brings the reports up to date, and says whether any rank is left to watch.
func (w *Watch) Poll() bool {
	w.polling.Lock()
	defer w.polling.Unlock()
	for rank, livenessFile := range w.open {
		if why := livenessFile.absence(); why != 0 {
			w.report(rank, why)
			livenessFile.release()
			delete(w.open, rank)
		}
	}
	return len(w.open) > 0
}

// Stop ends the reports.
func (w *Watch) Stop() {
	w.polling.Lock()
	defer w.polling.Unlock()
	for _, livenessFile := range w.open {
		livenessFile.release()
	}
	clear(w.open)
	close(w.stop)
}
