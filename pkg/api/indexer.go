package api

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/indexer"
	"moego/pkg/tensor"
)

type indexerSettings struct {
	NumSMs int
	PDL    bool
	Stream frame.CurrentStream
}

func (s *indexerSettings) options() indexer.Options {
	return indexer.Options{SMs: s.NumSMs, Dependent: s.PDL, Stream: cuda.Stream(s.Stream)}
}

// queryArguments open the arguments of both paged and unpaged logits.
type queryArguments struct {
	Q                       tensor.View
	QScales                 tensor.View `name:"q[1]" optional:"true"`
	Weights                 tensor.View
	CleanLogits, BF16Logits bool
	indexerSettings
}

func (a *queryArguments) problemWithoutKeys() indexer.Problem {
	return indexer.Problem{Q: a.Q, QScales: a.QScales, Weights: a.Weights, Cleans: a.CleanLogits, BF16Logits: a.BF16Logits}
}

type unpagedArguments struct {
	queryArguments
	Keys         tensor.View `name:"kv[0]"`
	KeyScales    tensor.View `name:"kv[1]"`
	Starts       tensor.View `name:"cu_seq_len_k_start"`
	Ends         tensor.View `name:"cu_seq_len_k_end"`
	MaxSeqlenK   int
	ScheduleMeta tensor.View `optional:"true"`
}

func (a *unpagedArguments) problem() indexer.Problem {
	p := a.problemWithoutKeys()
	p.Keys, p.KeyScales, p.Starts, p.Ends = a.Keys, a.KeyScales, a.Starts, a.Ends
	p.Width, p.Hint = a.MaxSeqlenK, a.ScheduleMeta
	return p
}

type pagedArguments struct {
	queryArguments
	KVCache, ContextLens, BlockTable, ScheduleMeta tensor.View
	Indices                                        tensor.View `optional:"true"`
	MaxContextLen                                  int
}

func (a *pagedArguments) problem() indexer.Problem {
	p := a.problemWithoutKeys()
	p.Cache, p.Lengths, p.Table = a.KVCache, a.ContextLens, a.BlockTable
	p.Schedule, p.Indices, p.Width = a.ScheduleMeta, a.Indices, a.MaxContextLen
	return p
}

// logitsOutputs are the tensors that an indexer.Plan asks for.
type logitsOutputs struct {
	Logits   tensor.View `name:"the logits"`
	Schedule tensor.View `name:"the schedule" optional:"true"`
}

func (o *logitsOutputs) fill(p *indexer.Problem, options indexer.Options, mayBlock bool) (done bool, err error) {
	p.Logits = o.Logits
	if o.Schedule.Present() {
		p.Schedule = o.Schedule
	}
	return p.Run(options, mayBlock)
}

// FastPlanLogits checks the inputs of Logits. It returns the logits' rows, columns and pitch, and the schedule's rows.
func FastPlanLogits(address int64) int64 {
	return frame.Serve(address, func(a *unpagedArguments) (indexer.Plan, error) {
		problem := a.problem()
		return problem.Plan(a.options())
	})
}

// FastLogits is Logits if that is only a launch, and says whether it was.
func FastLogits(address int64) int64 { return serveLogits(address, false) }

// Logits computes the attention indexer's logits, from keys that are not paged.
func Logits(address int64) int64 { return serveLogits(address, true) }

func serveLogits(address int64, mayBlock bool) int64 {
	type arguments struct {
		unpagedArguments
		logitsOutputs
	}
	return frame.Serve(address, func(a *arguments) (bool, error) {
		problem := a.problem()
		return a.fill(&problem, a.options(), mayBlock)
	})
}

// FastPlanPagedLogits is FastPlanLogits for PagedLogits.
func FastPlanPagedLogits(address int64) int64 {
	return frame.Serve(address, func(a *pagedArguments) (indexer.Plan, error) {
		problem := a.problem()
		return problem.Plan(a.options())
	})
}

// FastPagedLogits is PagedLogits if that is only a launch, and says whether it was.
func FastPagedLogits(address int64) int64 { return servePagedLogits(address, false) }

// PagedLogits computes the attention indexer's logits, from a paged cache of keys.
func PagedLogits(address int64) int64 { return servePagedLogits(address, true) }

func servePagedLogits(address int64, mayBlock bool) int64 {
	type arguments struct {
		pagedArguments
		logitsOutputs
	}
	return frame.Serve(address, func(a *arguments) (bool, error) {
		problem := a.problem()
		return a.fill(&problem, a.options(), mayBlock)
	})
}

type pagedScheduleArguments struct {
	ContextLens tensor.View
	BlockKV     int
	Shares      int         `name:"num_sms"`
	Indices     tensor.View `optional:"true"`
}

func (a *pagedScheduleArguments) schedule() indexer.Schedule {
	return indexer.Schedule{Lengths: a.ContextLens, PageKeys: a.BlockKV, Shares: a.Shares, Indices: a.Indices}
}

// FastCheckLogitsSchedule checks the inputs of ScheduleLogits.
func FastCheckLogitsSchedule(address int64) int64 {
	return frame.Serve(address, func(a *pagedScheduleArguments) (frame.None, error) {
		schedule := a.schedule()
		return frame.None{}, schedule.Check()
	})
}

// ScheduleLogits shares out the work of paged logits.
func ScheduleLogits(address int64) int64 {
	type arguments struct {
		pagedScheduleArguments
		indexerSettings
		Positions tensor.View `name:"the schedule"`
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		schedule := a.schedule()
		schedule.Positions = a.Positions
		return frame.None{}, schedule.Write(a.options())
	})
}

type prefillScheduleArguments struct {
	Starts                tensor.View `name:"cu_seq_len_k_start"`
	Ends                  tensor.View `name:"cu_seq_len_k_end"`
	NumKVTokens, NumHeads int
	indexerSettings
}

func (a *prefillScheduleArguments) schedule() indexer.PrefillSchedule {
	return indexer.PrefillSchedule{Starts: a.Starts, Ends: a.Ends, Keys: a.NumKVTokens, Heads: a.NumHeads}
}

// FastPlanPrefillSchedule checks the inputs of SchedulePrefill, and returns the size of its output.
func FastPlanPrefillSchedule(address int64) int64 {
	return frame.Serve(address, func(a *prefillScheduleArguments) (int, error) {
		schedule := a.schedule()
		return schedule.Size(a.options())
	})
}

// SchedulePrefill shares out the work of unpaged logits.
func SchedulePrefill(address int64) int64 {
	type arguments struct {
		prefillScheduleArguments
		Positions tensor.View `name:"the schedule"`
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		schedule := a.schedule()
		schedule.Positions = a.Positions
		return frame.None{}, schedule.Write(a.options())
	})
}
