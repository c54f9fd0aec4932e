package peer

import (
	"errors"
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
	Closed Absence = 1 + iota // it has closed its beacon
	Ended                     // its process has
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

// Close puts the beacon out.
func (b *Beacon) Close() error { return b.file.Close() }

func (s Sign) absence() Absence {
	err := s.verify(0)
	if err == nil {
		return 0
	}
	// A process that has ended has no memory, even before its parent has waited for it.
	process, _, _ := strings.Cut(s.File, "/fd/")
	if sizes, _ := os.ReadFile(process + "/statm"); len(sizes) == 0 || sizes[0] == '0' {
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
	lit     map[int]Sign
}

// NewWatch reports each rank once, when its beacon has gone out. It leaves out beacons that it cannot see to begin
// with, as those of another user or process namespace.
func NewWatch(signs map[int]Sign, report func(rank int, why Absence)) *Watch {
	w := &Watch{report: report, stop: make(chan struct{}), lit: map[int]Sign{}}
	for rank, sign := range signs {
		if sign.verify(0) == nil {
			w.lit[rank] = sign
		}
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
	for rank, sign := range w.lit {
		if why := sign.absence(); why != 0 {
			w.report(rank, why)
			delete(w.lit, rank)
		}
	}
	return len(w.lit) > 0
}

// Stop ends the reports.
func (w *Watch) Stop() {
	w.looking.Lock()
	defer w.looking.Unlock()
	clear(w.lit)
	close(w.stop)
}
