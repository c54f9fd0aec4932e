package ep

import (
	"cmp"
	"fmt"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"moego/pkg/tensor"
)

// TileProgress is how a GEMM that is still running tells a combine which of its rows are finished.
type TileProgress struct {
	Signals  tensor.View // for each local expert, one for each TileRows rows
	TileRows int         // 0 for one signal for each expert, which is set; otherwise the signals count up
	Finished int         // a signal's value by then
	SMs      int         // that send meanwhile

	Runs, SourceTokens tensor.View // of the dispatch
}

type progressParams struct {
	combine         combineParams
	signals         uint64 `cuda:"const int*"` // [local experts][tiles]
	runs            uint64 `cuda:"const i64*"`
	sourceTokens    uint64 `cuda:"const int*"`
	tileRows, tiles int32
	finished        int32 // a signal's value once its tile is finished
	counts          bool  // a signal only rises, so a higher value is a mistake
}

func (p *TileProgress) tileRows(s Shape) int {
	return min(cmp.Or(p.TileRows, s.ExpertRows()), s.ExpertRows())
}

func (p *TileProgress) tiles(s Shape) int { return tensor.CeilDiv(s.ExpertRows(), p.tileRows(s)) }

func (p *TileProgress) check(c *tensor.Check, s Shape) {
	if p.TileRows == 0 {
		c.Range("src_signal_expect_value", p.Finished, math.MinInt32, math.MaxUint32)
	} else {
		c.Range("block_m", p.TileRows, 1, math.MaxInt32)
		c.Range("threshold", p.Finished, 1, math.MaxInt32)
	}
	c.Range("num_sms", p.SMs, 0, math.MaxInt32)
	if c.Err != nil {
		return
	}
	dtype := tensor.Int32
	if p.Signals.DType == tensor.Uint32 {
		dtype = tensor.Uint32
	}
	c.Dense(&p.Signals, dtype, p.Signals.Shape[:p.Signals.Dims]...)
	if needed := s.LocalExperts() * p.tiles(s); p.Signals.Count() < needed {
		c.Failf("%s has %d elements, but must have at least %d, %d for each local expert", p.Signals.Name, p.Signals.Count(), needed, p.tiles(s))
	}
	c.Dense(&p.Runs, tensor.Int64, s.LocalExperts(), s.Ranks)
	c.Dense(&p.SourceTokens, tensor.Int32, s.LocalExperts(), s.ExpertRows())
}

func (c *call) awaitsTiles() bool { return c.results.Progress != nil }

// unfinishedError reads the record of a combine that gave up on its GEMM.
func unfinishedError(record uint64) error {
	return fmt.Errorf("a signal of local expert %d stayed at %d, but must reach threshold or src_signal_expect_value, and "+
		"not pass it, within the timeout; this buffer is now out of step with its peers, so build a new one", record>>32-1, int32(record))
}

// sendAsFinished launches the first half of a combine. Unless it sends, it only waits for the GEMM.
func (g *gpuBackend) sendAsFinished(c *call, sends bool) error {
	p, launch := c.results.Progress, g.launchShape(c)
	common := g.callParams(c, sends, false)
	common.admitsNextKernel, launch.Dependent, launch.Blocks = false, false, max(1, min(p.SMs, g.blocks/2))
	return g.kernels["send_finished"].Launch(launch, unsafe.Pointer(&progressParams{
		combine: combineParamsOf(c, common), signals: p.Signals.Address(), runs: p.Runs.Address(), sourceTokens: p.SourceTokens.Address(),
		tileRows: int32(p.tileRows(c.shape)), tiles: int32(p.tiles(c.shape)), finished: int32(p.Finished), counts: p.TileRows != 0,
	}))
}

func (g *gpuPacker) awaitTiles(c *call, _ time.Time) (over bool, err error) {
	return true, g.device.Do(func() error { return g.sendAsFinished(c, false) })
}

func (h *cpuPacker) awaitTiles(c *call, since time.Time) (over bool, err error) {
	return h.pollTiles(c, since), nil
}

// pollTiles waits a short while, and says whether the waiting is over. On the CPU only another thread can end it.
func (h *cpuBackend) pollTiles(c *call, since time.Time) (over bool) {
	s, p, start := c.shape, c.results.Progress, time.Now()
	for expert := range s.LocalExperts() {
		last := tensor.Elements[int64](&p.Runs)[(expert+1)*s.Ranks-1]
		signals := rowOf[atomic.Int32](&p.Signals, expert, p.tiles(s))
		for tile := 0; tile < len(signals) && tile*p.tileRows(s) < int(last>>32)+int(int32(last)); {
			switch value := signals[tile].Load(); {
			case value == int32(p.Finished):
				tile++
			case p.TileRows != 0 && int(value) > p.Finished || time.Since(since) > h.Timeout:
				h.record.unfinished.Store(uint64(expert+1)<<32 | uint64(uint32(value)))
				h.breakBuffer()
				return true
			case time.Since(start) > sliceTime:
				return false
			default:
				time.Sleep(pollInterval)
			}
		}
	}
	return true
}
