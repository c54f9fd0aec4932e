package gemm

import (
	"math"
	"sync/atomic"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

// leastSignalRows is the lowest tile that signals, so callers can size the signals before they know the tile.
const leastSignalRows = 64

// SignalGrid says how a masked problem with Signals reports its progress: each finished tile adds 1 to the signal of
// its group and its tileRows rows, which are finished once that has gained tiles.
func SignalGrid(p *Problem, options *Options) (tileRows, tiles int, err error) {
	if err := p.check(); err != nil || p.D.Device == tensor.CPU || p.D.Count() == 0 {
		return leastSignalRows, tensor.CeilDiv(p.n(), cpu.TileColumns), err
	}
	device, err := cuda.Get(int(p.D.Device))
	if err != nil {
		return 0, 0, err
	}
	w, rows := p.workload(device.Properties, options.Limits)
	w.AMNMajor, w.BMNMajor = false, false // such FP8 operands are copied first
	kernel := plan(w, rows)
	return kernel.Rows, tensor.CeilDiv(p.n(), kernel.Columns), nil
}

func (p *Problem) checkSignals(c *tensor.Check) {
	s := &p.Signals
	c.Dense(s, tensor.Int32, s.Shape[:s.Dims]...)
	if needed := p.groups() * tensor.CeilDiv(p.m(), leastSignalRows); s.Count() < needed {
		c.Failf("signal has %d elements, but must have at least %d, one for every %d rows of each group", s.Count(), needed, leastSignalRows)
	}
	c.Range("the number of elements of signal", s.Count(), 0, math.MaxInt32)
	if p.Form != Masked || !p.fp8() || p.Gating.On {
		c.Failf("signal is given, but only the masked FP8 GEMM takes one")
	}
}

func (p *Problem) signalOnCPU(spans []span) {
	signals := tensor.Elements[atomic.Int32](&p.Signals)
	for _, s := range spans {
		for tile := 0; signals != nil && tile*leastSignalRows < s.rows; tile++ {
			signals[s.group*tensor.CeilDiv(p.m(), leastSignalRows)+tile].Add(int32(tensor.CeilDiv(p.n(), cpu.TileColumns)))
		}
	}
}
