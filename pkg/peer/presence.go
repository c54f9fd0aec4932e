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
	Closed    Absence = 1 + iota // it has closed its beacon
	Ended                        // its process has
	EndedIdle                    // the same, with no work left undone
)

const watchPeriod = 100 * time.Millisecond

// Beacon shows the ranks of this host that one of them is still there. It is an open file and nothing else, so it goes
// out however the process ends, and a forked child does not keep it lit.
type Beacon struct {
	Sign Sign
	file *os.File
}

// NewBeacon lights a beacon.
func NewBeacon() (*Beacon, error) {
	file, sign, err := newAnonymousFile(0)
	return &Beacon{sign, file}, err
}

const busyMode, idleMode = 0o600, 0o400

// SetIdle says whether the rank has finished all the work that it has begun. It can still be read after the process's end.
func (b *Beacon) SetIdle(idle bool) error {
	if idle {
		return b.file.Chmod(idleMode)
	}
	return b.file.Chmod(busyMode)
}

// Close puts the beacon out.
func (b *Beacon) Close() error { return b.file.Close() }

// watched is another rank's beacon. It is held open if that rank is another process.
type watched struct {
	Sign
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

// Watch looks at other ranks' beacons now and then.
type Watch struct {
	report func(rank int, why Absence)
	stop   chan struct{}

	looking sync.Mutex
	lit     map[int]watched
}

// NewWatch reports each rank once, when its beacon has gone out. It leaves out beacons that it cannot see to begin
// with, as those of another user or process namespace.
func NewWatch(signs map[int]Sign, report func(rank int, why Absence)) *Watch {
	w := &Watch{report: report, stop: make(chan struct{}), lit: map[int]watched{}}
	for rank, sign := range signs {
		if sign.verify(0) != nil {
			continue
		}
		beacon := watched{Sign: sign}
		if !strings.HasPrefix(sign.File, fmt.Sprintf("/proc/%d/", os.Getpid())) {
			beacon.file, _ = os.Open(sign.File) // without it, an end never counts as idle
		}
		w.lit[rank] = beacon
	}
	go func() {
		for ticks := time.Tick(watchPeriod); w.Look(); {
			select {
			case <-ticks:
			case <-w.stop:
			}
		}
	}()
	return w
}

// Look brings the reports up to date, and says whether any rank is left to watch.
func (w *Watch) Look() bool {
	w.looking.Lock()
	defer w.looking.Unlock()
	for rank, beacon := range w.lit {
		if why := beacon.absence(); why != 0 {
			w.report(rank, why)
			beacon.release()
			delete(w.lit, rank)
		}
	}
	return len(w.lit) > 0
}

// Stop ends the reports.
func (w *Watch) Stop() {
	w.looking.Lock()
	defer w.looking.Unlock()
	for _, beacon := range w.lit {
		beacon.release()
	}
	clear(w.lit)
	close(w.stop)
}
