package indexer

import (
	"math"
	"unsafe"

	"moego/kernels/cpu"
	"moego/pkg/tensor"
)

// A task's tokens and keys are enough to pay for widening each other, and a step's keys stay in the first cache.
const (
	taskTokens = 8
	taskKeys   = 2048
	stepKeys   = 32 // no page is smaller
)

type cpuTask struct {
	request, firstToken, tokens int
	keys                        keyRange
}

func (p *Problem) runOnCPU() error {
	r := p.rows(taskTokens)
	var tasks []cpuTask
	for request := range int(r.requests) {
		if err := r.checkBounds(request); err != nil {
			return err
		}
		tokens := r.tokensOf(request)
		if err := p.checkPagesOf(request, r.hull(request, 0, tokens).end); err != nil {
			return err
		}
		for first := 0; first < tokens; first += taskTokens {
			count := min(taskTokens, tokens-first)
			hull := r.hull(request, first, first+count)
			for key := hull.start; key < hull.end; key += taskKeys {
				tasks = append(tasks, cpuTask{request, first, count, keyRange{key, min(key+taskKeys, hull.end)}})
			}
		}
	}
	if p.Cleans && p.columns() > 0 {
		cpu.Parallel(p.rowCount(), func(row int) { p.clean(row, r.visible(row/int(r.requestTokens), row%int(r.requestTokens))) })
	}
	cpu.Parallel(len(tasks), func(i int) { p.score(&r, tasks[i]) })
	return nil
}

func (p *Problem) pageOf(request, key int) int {
	return int(*(*int32)(p.Table.At(0, request, key/p.Cache.Shape[1])))
}

func (p *Problem) checkPagesOf(request, keys int) error {
	for key := 0; p.paged() && key < keys; key += p.Cache.Shape[1] {
		if page := p.pageOf(request, key); page < 0 || page >= p.Cache.Shape[0] {
			return badPage.Err(request, uint32(page))
		}
	}
	return nil
}

func (p *Problem) store(row, column int, logits []float32) {
	if target := p.Logits.At(0, row, column); p.BF16Logits {
		cpu.RoundRow(logits, unsafe.Slice((*uint16)(target), len(logits)))
	} else {
		copy(unsafe.Slice((*float32)(target), len(logits)), logits)
	}
}

var minusInfinities = func() (run [1024]float32) {
	for i := range run {
		run[i] = float32(math.Inf(-1))
	}
	return run
}()

func (p *Problem) clean(row int, seen keyRange) {
	if seen.empty() {
		seen = keyRange{}
	}
	for _, unseen := range []keyRange{{0, seen.start}, {seen.end, p.columns()}} {
		for column := unseen.start; column < unseen.end; column += len(minusInfinities) {
			p.store(row, column, minusInfinities[:min(len(minusInfinities), unseen.end-column)])
		}
	}
}

// widenToken returns a row's heads and weights, as cpu.ScoreKeys takes them.
func (p *Problem) widenToken(row int) (heads, weights []float32) {
	stored := cpu.IndexerRows{Codes: unsafe.Add(p.Q.Data, row*p.heads()*p.rowBytes()), Count: p.heads(), Dim: p.dim(), FP4: p.fp4()}
	if p.mx() {
		stored.Exponents = unsafe.Add(p.QScales.Data, row*p.heads()*scaleBytes)
	}
	padded := tensor.Align(p.heads(), headsPerTile)
	heads, weights = make([]float32, padded*p.dim()), make([]float32, padded)
	stored.WidenAsHeads(heads)
	if given := p.Weights.At(0, row, 0); p.Weights.DType == tensor.BFloat16 {
		cpu.AddRow(weights[:p.heads()], unsafe.Slice((*uint16)(given), p.heads()), 1)
	} else {
		copy(weights, unsafe.Slice((*float32)(given), p.heads()))
	}
	return heads, weights
}

// widenKeys takes keys that lie in one page. It returns the scales that are still to be applied, which MX formats lack.
func (p *Problem) widenKeys(request int, step keyRange, wide []float32) []float32 {
	keys, scales := p.pages()
	page, slot := 0, step.start
	if p.paged() {
		page, slot = p.pageOf(request, step.start), step.start%keys.Size(-2)
	}
	scales = unsafe.Add(scales, page*keys.Stride(-3)+slot*scaleBytes)
	stored := cpu.IndexerRows{Codes: keys.At(page, slot, 0), Count: step.end - step.start, Dim: p.dim(), FP4: p.fp4()}
	if p.mx() {
		stored.Exponents = scales
		stored.WidenAsKeys(wide)
		return nil
	}
	stored.WidenAsKeys(wide)
	return unsafe.Slice((*float32)(scales), stored.Count)
}

func (p *Problem) score(r *rows, task cpuTask) {
	firstRow := r.firstRow(task.request) + task.firstToken
	var heads, weights [taskTokens][]float32
	for i := range task.tokens {
		heads[i], weights[i] = p.widenToken(firstRow + i)
	}
	keys, scores := make([]float32, stepKeys*p.dim()), make([]float32, stepKeys)
	for key := task.keys.start; key < task.keys.end; key += stepKeys {
		step := keyRange{key, min(key+stepKeys, task.keys.end)}
		scales := p.widenKeys(task.request, step, keys)
		for i := range task.tokens {
			seen := r.visible(task.request, task.firstToken+i)
			wanted := seen.within(step)
			if wanted.empty() {
				continue
			}
			cpu.ScoreKeys(heads[i], weights[i], keys, scores[:step.end-key])
			for k, scale := range scales {
				scores[k] *= scale
			}
			column := wanted.start
			if r.compressed {
				column -= seen.start
			}
			p.store(firstRow+i, column, scores[wanted.start-key:wanted.end-key])
		}
	}
}
