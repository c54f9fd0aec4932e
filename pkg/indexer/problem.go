// Package indexer computes the logits by which sparse attention picks its keys: for a token and a key, the weighted sum
// over heads of relu(head . key). kernels/indexer has the GPU's side.
package indexer

import (
	"slices"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/tensor"
)

const (
	maxKeys, maxRows       = 1 << 30, 1 << 30 // both are numbered in 32 bits
	maxShares              = 1 << 16
	pitchBytes             = 1024 // which callers count on
	scaleBytes             = 4
	maxPageKeys            = 128
	maxHeads, headMultiple = 128, 4
	headsPerTile           = 8 // every backend pads the heads with zeros to whole tiles
)

// Problem is one call. It is paged if it has a Cache, and its format is MXFP8 or MXFP4, by Q's type, if it has QScales.
type Problem struct {
	Q, QScales, Weights tensor.View

	Keys, KeyScales, Starts, Ends  tensor.View // without pages
	Hint                           tensor.View // without pages, and optional: from PrefillSchedule.Write
	Cache, Lengths, Table, Indices tensor.View // with pages

	Width      int  // max_context_len; or max_seqlen_k, where 0 means a column for every key
	Cleans     bool // writes -inf where a row does not see the key
	BF16Logits bool

	Logits   tensor.View
	Schedule tensor.View // with pages, from Schedule.Write; without, room for Plan.ScheduleRows positions
}

// Options affect speed and order, never the result.
type Options struct {
	SMs       int // 0 for all
	Dependent bool
	Stream    cuda.Stream
}

// Plan is what the caller has to allocate.
type Plan struct{ Rows, Columns, Pitch, ScheduleRows int }

func (p *Problem) paged() bool { return p.Cache.Present() }
func (p *Problem) mx() bool    { return p.QScales.Present() }
func (p *Problem) fp4() bool   { return p.mx() && p.Q.DType == tensor.Int8 }
func (p *Problem) heads() int  { return p.Q.Size(-2) }
func (p *Problem) nextN() int  { return p.Q.Size(-3) }

func (p *Problem) rowCount() int { return p.Q.Size(-4) * p.Q.Size(-3) }
func (p *Problem) rowBytes() int { return p.Q.Size(-1) }

func (p *Problem) dim() int {
	if p.fp4() {
		return 2 * p.rowBytes()
	}
	return p.rowBytes()
}

func (p *Problem) columns() int {
	if p.paged() || p.Width > 0 {
		return p.Width
	}
	return p.Keys.Size(-2)
}

func (p *Problem) logitType() tensor.DType {
	if p.BF16Logits {
		return tensor.BFloat16
	}
	return tensor.Float32
}

// pages views the keys as [pages, keys of a page, bytes], and finds the first page's scales. Unpaged keys are one page.
func (p *Problem) pages() (keys tensor.View, scales unsafe.Pointer) {
	if !p.paged() {
		return p.Keys, p.KeyScales.Data
	}
	keys, pageKeys := p.Cache, p.Cache.Shape[1]
	keys.Dims, keys.Shape[2], keys.Strides[1], keys.Strides[2] = 3, p.rowBytes(), p.rowBytes(), 1
	if keys.Count() == 0 {
		return keys, nil
	}
	return keys, unsafe.Add(keys.Data, pageKeys*p.rowBytes())
}

// rows takes unpaged tokens in groups of a size that suits the backend.
func (p *Problem) rows(groupTokens int) rows {
	if p.paged() {
		keys := min(p.Width, p.Table.Size(-1)*p.Cache.Shape[1])
		if p.Cache.Count() == 0 {
			keys = 0
		}
		return rowsOfLengths(&p.Lengths, p.nextN(), keys, p.Width)
	}
	r := rowsOfBounds(&p.Starts, &p.Ends, groupTokens, p.Keys.Size(-2), p.columns())
	r.compressed = p.Width > 0
	return r
}

func oneOf(c *tensor.Check, name string, value int, allowed ...int) {
	if !slices.Contains(allowed, value) {
		c.Failf("%s is %d, but must be one of %s", name, value, tensor.List(slices.Clone(allowed)))
	}
}

func checkHeads(c *tensor.Check, name string, heads int) {
	c.Range(name, heads, headMultiple, maxHeads)
	c.Multiple(name, heads, headMultiple)
}

func (p *Problem) checkQueries(c *tensor.Check, dims int) {
	if p.mx() && p.Q.DType != tensor.Int8 && p.Q.DType != tensor.E4M3 {
		c.Failf("q has dtype %s, but with scales must have dtype %s, for MXFP8, or %s, for MXFP4", p.Q.DType, tensor.E4M3, tensor.Int8)
	}
	if p.fp4() {
		c.Kind(&p.Q, tensor.Int8, dims)
		oneOf(c, "the size of an FP4 head of q, in values,", p.dim(), 64, 128)
	} else {
		c.Kind(&p.Q, tensor.E4M3, dims)
		oneOf(c, "the size of a head of q", p.dim(), 32, 64, 128)
	}
	if p.mx() {
		c.Dense(&p.QScales, tensor.Int32, p.Q.Shape[:dims-1]...)
	}
	checkHeads(c, "the number of heads of q", p.heads())
	c.Range("the number of tokens of q", p.rowCount(), 0, maxRows)
	c.Dense(&p.Q, p.Q.DType, p.Q.Shape[:dims]...)
	c.AlignedRows(&p.Q)

	weightType := tensor.Float32
	if p.Weights.DType == tensor.BFloat16 {
		weightType = tensor.BFloat16
	}
	c.Shape(&p.Weights, weightType, p.rowCount(), p.heads())
	c.Strides(&p.Weights, p.Weights.Strides[0], 1)
}

func (p *Problem) checkUnpaged(c *tensor.Check) {
	p.checkQueries(c, 3)
	keys, scaleType := p.Keys.Size(-2), tensor.Float32
	if p.mx() {
		scaleType = tensor.Int32
	}
	c.Dense(&p.Keys, p.Q.DType, keys, p.rowBytes())
	c.AlignedRows(&p.Keys)
	c.Range("the number of keys in kv", keys, 0, maxKeys)
	c.Dense(&p.KeyScales, scaleType, keys)
	c.Shape(&p.Starts, tensor.Int32, p.rowCount())
	c.Shape(&p.Ends, tensor.Int32, p.rowCount())
	if p.Hint.Present() {
		c.Dense(&p.Hint, tensor.Int32, p.Hint.Size(-1))
	}
	c.Range("max_seqlen_k", p.Width, 0, maxKeys)
	if p.Width > 0 && p.Cleans {
		c.Failf("max_seqlen_k is %d, but must be 0 unless clean_logits is False", p.Width)
	}
}

func (p *Problem) checkPaged(c *tensor.Check) {
	p.checkQueries(c, 4)
	requests, pages, pageKeys, slotBytes := p.Q.Size(-4), p.Cache.Shape[0], p.Cache.Shape[1], p.rowBytes()+scaleBytes
	c.Range("next_n, the second size of q,", p.nextN(), 1, maxRows)
	c.Kind(&p.Cache, tensor.Uint8, 4)
	checkPageKeys(c, "block_kv, the second size of kv_cache,", pageKeys)
	c.Shape(&p.Cache, tensor.Uint8, pages, pageKeys, 1, slotBytes)
	c.Strides(&p.Cache, p.Cache.Strides[0], slotBytes, slotBytes, 1)
	c.Range("the number of pages of kv_cache", pages, 0, maxKeys)
	c.Multiple("the first stride of kv_cache", p.Cache.Stride(-4), scaleBytes)
	c.Multiple("the address of kv_cache", int(p.Cache.Address()), scaleBytes)
	if p.Lengths.Dims == 1 {
		c.Shape(&p.Lengths, tensor.Int32, requests)
	} else {
		c.Shape(&p.Lengths, tensor.Int32, requests, p.nextN())
	}
	c.Shape(&p.Table, tensor.Int32, requests, p.Table.Size(-1))
	checkIndices(c, &p.Indices, requests)
	checkSchedule(c, &p.Schedule)
	c.Range("max_context_len", p.Width, 0, maxKeys)
}

func checkPageKeys(c *tensor.Check, name string, keys int) { oneOf(c, name, keys, 32, 64, maxPageKeys) }

func checkIndices(c *tensor.Check, indices *tensor.View, requests int) {
	if indices.Present() {
		c.Shape(indices, tensor.Int32, requests)
	}
}

func checkSchedule(c *tensor.Check, schedule *tensor.View) {
	c.Dense(schedule, tensor.Int32, schedule.Size(-2), 2)
	c.Range("the number of rows of schedule_meta", schedule.Size(-2), 2, maxShares+1)
}

func (p *Problem) check() tensor.Check {
	c := tensor.CheckOn(p.Q.Device, p.Q.Name)
	if p.paged() {
		p.checkPaged(&c)
	} else {
		p.checkUnpaged(&c)
	}
	return c
}

// Plan checks the inputs, and sizes the outputs.
func (p *Problem) Plan(options Options) (Plan, error) {
	if c := p.check(); c.Err != nil {
		return Plan{}, c.Err
	}
	plan := Plan{Rows: p.rowCount(), Columns: p.columns(), Pitch: tensor.Align(p.columns(), pitchBytes/p.logitType().Bytes())}
	if !p.paged() && p.Q.Device != tensor.CPU {
		device, err := cuda.Get(int(p.Q.Device))
		if err != nil {
			return Plan{}, err
		}
		plan.ScheduleRows = options.smsOf(device.Properties) + 1
	}
	return plan, nil
}

// Run writes Logits. Unless it may block, it leaves undone what needs the CPU's time or a compile.
func (p *Problem) Run(options Options, mayBlock bool) (done bool, err error) {
	c := p.check()
	c.Shape(&p.Logits, p.logitType(), p.rowCount(), p.columns())
	c.AlignedRows(&p.Logits)
	if !p.paged() && p.Q.Device != tensor.CPU {
		checkSchedule(&c, &p.Schedule)
	}
	switch {
	case c.Err != nil || p.rowCount() == 0:
		return true, c.Err
	case p.Q.Device != tensor.CPU:
		return p.runOnGPU(options, mayBlock)
	case !mayBlock:
		return false, nil
	}
	return true, p.runOnCPU()
}
