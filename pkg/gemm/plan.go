package gemm

import (
	"math"
	"sync"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// Limits is what the user's settings allow a plan. Zero means no limit.
type Limits struct {
	SMs                         int
	RowMultiple, ColumnMultiple int
	MaxColumns                  int
}

// Workload is what a kernel is chosen for, apart from the number of rows in a group.
type Workload struct {
	Form Form
	Format
	Groups, N, K int // K is one group's
	Limits       Limits
	SharedBytes  int  // the most that a block of the portable kernel can have
	Signals      bool // finished tiles are reported

	PaddedTo         int  // if the groups' rows are worked out from a total in which each is padded to a multiple of this
	MayHaveSpareRows bool // the groups' rows are guessed from an allocation that they may not fill
}

func (p *Problem) workload(device cuda.Properties, limits Limits) (w Workload, rows int) {
	if limits.SMs <= 0 || limits.SMs > device.SMs {
		limits.SMs = device.SMs
	}
	w = Workload{SharedBytes: device.SharedBytes, Form: p.Form, Format: p.format(device), Groups: max(1, p.groups()), N: p.n(), K: p.k(), Limits: limits, Signals: p.Signals.Present()}
	rows = p.likelyRows()
	switch {
	case p.Form.groupsAlongK():
		w.K = tensor.CeilDiv(w.K, w.Groups)
	case p.Form == Contiguous && p.ExpectedM > 0:
		w.Groups = min(w.Groups, tensor.CeilDiv(p.m(), rows))
	case p.Form == Contiguous:
		w.Groups, w.PaddedTo = min(w.Groups, tensor.CeilDiv(p.m(), p.Alignment)), p.Alignment
	case p.Form == Psum:
		w.MayHaveSpareRows = p.ExpectedM <= 0
	}
	return w, rows
}

// likelyRows is the host's best guess at the rows in a group.
func (p *Problem) likelyRows() int {
	switch {
	case p.Form.hasWholeRows():
		return p.m()
	case p.ExpectedM > 0:
		return min(p.ExpectedM, p.m())
	}
	// Padding takes half an alignment from the average group.
	return max(1, min(p.m(), p.Alignment/2), p.m()/max(1, p.groups())-p.Alignment/2)
}

// choose picks the kernel with the lowest predicted time. The limits on a tile are a wish, dropped if none meets it.
func choose(w Workload, rows int) (best Kernel) {
	if w.Portable {
		return choosePortable(w, rows)
	}
	lowest := math.Inf(1)
	for _, tile := range w.Tiles() {
		kernel, legal := KernelFor(tile, w)
		if !legal || tile.Rows%max(1, w.Limits.RowMultiple) != 0 || tile.Columns%max(1, w.Limits.ColumnMultiple) != 0 {
			continue
		}
		if w.Limits.MaxColumns > 0 && tile.Columns > w.Limits.MaxColumns {
			continue
		}
		if time := H100.Cost(kernel, w, rows); time < lowest {
			best, lowest = kernel, time
		}
	}
	if wishless := (Limits{SMs: w.Limits.SMs}); best == (Kernel{}) && w.Limits != wishless {
		w.Limits = wishless
		return choose(w, rows)
	}
	return best
}

// recentPlans has a fixed size, because engines warm up with every M that there is.
var recentPlans [1021]struct {
	sync.Mutex
	workload Workload
	rows     int
	kernel   Kernel
}

// plan is choose, remembered.
func plan(w Workload, rows int) Kernel {
	recent := &recentPlans[(((w.N*31+w.K)*31+w.Groups)*31+rows)%len(recentPlans)]
	recent.Lock()
	defer recent.Unlock()
	if recent.workload != w || recent.rows != rows {
		recent.workload, recent.rows, recent.kernel = w, rows, choose(w, rows)
	}
	return recent.kernel
}
