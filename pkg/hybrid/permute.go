package hybrid

import (
	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// The exchange fails a dispatch whose rows do not fit its outputs. To drop those rows instead, a dispatch delivers a row
// for each token, and its handle says where each top-k slot's row would be if they were grouped by expert.

// Permutation has the same rows in both layouts.
type Permutation struct {
	Routes   tensor.View // the handle's
	ByToken  ep.Rows     // with a weight for each top-k slot
	ByExpert ep.Rows     // with a weight for each row
}

func (p *Permutation) device() tensor.Device { return p.Routes.Device }
func (p *Permutation) tokens() int           { return p.Routes.Size(-2) }
func (p *Permutation) topK() int             { return p.Routes.Size(-1) - ep.RouteColumns }
func (p *Permutation) rows() int             { return p.ByExpert.Values.Size(-2) }

func (p *Permutation) rowBytes() int {
	return p.ByToken.Values.Size(-1) * p.ByToken.Values.DType.Bytes()
}

func (p *Permutation) startCheck() tensor.Check {
	c := tensor.CheckOn(p.device(), "the handle")
	c.Dense(&p.Routes, tensor.Int32, p.tokens(), p.Routes.Size(-1))
	c.Range("the handle's top-k", p.topK(), 1, ep.MaxTopK)
	return c
}

// forKeptSlots visits those of a token's top-k slots that have a row.
func (p *Permutation) forKeptSlots(token int, visit func(slot, row int)) {
	for slot, row := range rowOf[int32](&p.Routes, token, p.Routes.Size(-1))[ep.RouteColumns:] {
		if row >= 0 && int(row) < p.rows() {
			visit(slot, int(row))
		}
	}
}

// Permute copies the tokens into a fixed number of rows, and zeroes those that no token fills.
type Permute struct {
	Permutation
	Counts, Ends tensor.View // the handle's: each local expert's rows, and where its padding ends
	Rows         int

	keptCounts, overflow tensor.View
}

// Plan describes the rows, each expert's number of them with its padding, and a flag that says that some were dropped.
func (p *Permute) Plan() ([]*tensor.View, error) {
	c, out, from, to := p.startCheck(), outputs{device: p.device()}, &p.ByToken, &p.ByExpert
	c.Dense(&p.Counts, tensor.Int32, p.Counts.Size(-1))
	c.Dense(&p.Ends, tensor.Int32, p.Counts.Size(-1))
	c.Range("the number of local experts", p.Counts.Size(-1), 1, ep.MaxExperts)
	c.Range("num_permuted_tokens", p.Rows, 0, MaxPermutedRows)
	checkHidden(&c, &from.Values, from.Values.DType, p.tokens())
	out.add(&to.Values, "values", from.Values.DType, p.Rows, from.Values.Size(-1))
	if from.Scales.Present() {
		c.Dense(&from.Scales, tensor.Float32, p.tokens(), from.Scales.Size(-1))
		out.add(&to.Scales, "scales", tensor.Float32, p.Rows, from.Scales.Size(-1))
	}
	if from.TopKWeights.Present() {
		c.Dense(&from.TopKWeights, tensor.Float32, p.tokens(), p.topK())
		out.add(&to.TopKWeights, "weights", tensor.Float32, p.Rows)
	}
	out.add(&p.keptCounts, "counts", tensor.Int64, p.Counts.Size(-1))
	out.add(&p.overflow, "overflow", tensor.Int32, 1)
	return out.views, c.Err
}

// MaxPermutedRows keeps a row's index within 32 bits.
//
//python:export
const MaxPermutedRows = 1 << 30

// Run fills them in.
func (p *Permute) Run(stream cuda.Stream) error {
	if p.device() != tensor.CPU {
		return p.runOnGPU(stream)
	}
	from, to, bytes, words := &p.ByToken, &p.ByExpert, p.rowBytes(), p.ByToken.Scales.Size(-1)
	for _, output := range []*tensor.View{&to.Values, &to.Scales, &to.TopKWeights, &p.overflow} {
		clear(tensor.Elements[byte](output))
	}
	cpu.Parallel(p.tokens(), func(token int) {
		p.forKeptSlots(token, func(slot, row int) {
			copy(rowOf[byte](&to.Values, row, bytes), rowOf[byte](&from.Values, token, bytes))
			copy(rowOf[int32](&to.Scales, row, words), rowOf[int32](&from.Scales, token, words))
			copy(rowOf[int32](&to.TopKWeights, row, 1), rowOf[int32](&from.TopKWeights, token*p.topK()+slot, 1))
		})
	})
	first := 0
	for expert, end := range tensor.Elements[int32](&p.Ends) {
		tensor.Elements[int64](&p.keptCounts)[expert] = int64(min(int(end), p.Rows) - min(first, p.Rows))
		first = int(end)
	}
	if first > p.Rows {
		tensor.Elements[int32](&p.overflow)[0] = 1
	}
	return nil
}

// Unpermute sums each token's BF16 rows, and puts their weights back in its top-k slots. A dropped row counts as zero.
type Unpermute struct{ Permutation }

// Plan describes the sums and the weights.
func (u *Unpermute) Plan() ([]*tensor.View, error) {
	c, out, from, to := u.startCheck(), outputs{device: u.device()}, &u.ByExpert, &u.ByToken
	checkHidden(&c, &from.Values, tensor.BFloat16, u.rows())
	c.Range("the number of rows in hidden", u.rows(), 0, MaxPermutedRows)
	out.add(&to.Values, "values", tensor.BFloat16, u.tokens(), from.Values.Size(-1))
	if from.TopKWeights.Present() {
		c.Dense(&from.TopKWeights, tensor.Float32, u.rows())
		out.add(&to.TopKWeights, "weights", tensor.Float32, u.tokens(), u.topK())
	}
	return out.views, c.Err
}

// Run fills in those of the tokens that have arrived. A combine reads no others.
func (u *Unpermute) Run(stream cuda.Stream) error {
	if u.device() != tensor.CPU {
		return u.runOnGPU(stream)
	}
	from, to, hidden := &u.ByExpert, &u.ByToken, u.ByExpert.Values.Size(-1)
	clear(tensor.Elements[byte](&to.TopKWeights))
	cpu.Parallel(u.tokens(), func(token int) {
		sums := make([]float32, hidden)
		u.forKeptSlots(token, func(slot, row int) {
			cpu.AddRow(sums, rowOf[uint16](&from.Values, row, hidden), 1)
			copy(rowOf[int32](&to.TopKWeights, token*u.topK()+slot, 1), rowOf[int32](&from.TopKWeights, row, 1))
		})
		cpu.RoundRow(sums, rowOf[uint16](&to.Values, token, hidden))
	})
	return nil
}
