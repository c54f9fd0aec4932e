package api

import (
	"moego/pkg/frame"
	"moego/pkg/indexer"
)

func readIndexerOptions(f *frame.Frame) indexer.Options {
	return indexer.Options{SMs: f.Int("num_sms"), Dependent: f.Bool("pdl"), Stream: f.Stream()}
}

func readLogitsProblem(f *frame.Frame) (p indexer.Problem, options indexer.Options) {
	p.Q, p.QScales, p.Weights = f.Tensor("q"), f.OptionalTensor("q[1]"), f.Tensor("weights")
	if f.Bool("whether keys are paged") {
		p.Cache, p.Lengths, p.Table = f.Tensor("kv_cache"), f.Tensor("context_lens"), f.Tensor("block_table")
		p.Schedule, p.Indices, p.Width = f.Tensor("schedule_meta"), f.OptionalTensor("indices"), f.Int("max_context_len")
	} else {
		p.Keys, p.KeyScales = f.Tensor("kv[0]"), f.Tensor("kv[1]")
		p.Starts, p.Ends, p.Width = f.Tensor("cu_seq_len_k_start"), f.Tensor("cu_seq_len_k_end"), f.Int("max_seqlen_k")
		p.Hint = f.OptionalTensor("schedule_meta")
	}
	p.Cleans, p.BF16Logits = f.Bool("clean_logits"), f.Bool("whether logits are BF16")
	return p, readIndexerOptions(f)
}

// FastPlanLogits checks the inputs of Logits, and returns an indexer.Plan.
func FastPlanLogits(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		p, options := readLogitsProblem(&f)
		if f.Err() != nil {
			return f.Err()
		}
		plan, err := p.Plan(options)
		f.Return(plan.Rows, plan.Columns, plan.Pitch, plan.ScheduleRows)
		return err
	})
}

func serveLogits(address int64, mayBlock bool) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		p, options := readLogitsProblem(&f)
		p.Logits = f.Tensor("the logits")
		if !f.SkipNone() {
			p.Schedule = f.Tensor("the schedule")
		}
		if f.Err() != nil {
			return f.Err()
		}
		done, err := p.Run(options, mayBlock)
		f.ReturnBool(done)
		return err
	})
}

// FastLogits is Logits if that is only a launch, and says whether it was.
func FastLogits(address int64) int64 { return serveLogits(address, false) }

// Logits computes the attention indexer's logits.
func Logits(address int64) int64 { return serveLogits(address, true) }

func readLogitsSchedule(f *frame.Frame) indexer.Schedule {
	return indexer.Schedule{
		Lengths: f.Tensor("context_lens"), PageKeys: f.Int("block_kv"), Shares: f.Int("num_sms"), Indices: f.OptionalTensor("indices"),
	}
}

// FastCheckLogitsSchedule checks the inputs of ScheduleLogits.
func FastCheckLogitsSchedule(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		s := readLogitsSchedule(&f)
		if f.Err() != nil {
			return f.Err()
		}
		return s.Check()
	})
}

// ScheduleLogits shares out the work of paged logits.
func ScheduleLogits(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		s, options := readLogitsSchedule(&f), readIndexerOptions(&f)
		s.Positions = f.Tensor("the schedule")
		if f.Err() != nil {
			return f.Err()
		}
		return s.Write(options)
	})
}

func readPrefillSchedule(f *frame.Frame) (indexer.PrefillSchedule, indexer.Options) {
	s := indexer.PrefillSchedule{
		Starts: f.Tensor("cu_seq_len_k_start"), Ends: f.Tensor("cu_seq_len_k_end"), Keys: f.Int("num_kv_tokens"), Heads: f.Int("num_heads"),
	}
	return s, readIndexerOptions(f)
}

// FastPlanPrefillSchedule checks the inputs of SchedulePrefill, and returns the size of its output.
func FastPlanPrefillSchedule(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		s, options := readPrefillSchedule(&f)
		if f.Err() != nil {
			return f.Err()
		}
		size, err := s.Size(options)
		f.Return(size)
		return err
	})
}

// SchedulePrefill shares out the work of unpaged logits.
func SchedulePrefill(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		s, options := readPrefillSchedule(&f)
		s.Positions = f.Tensor("the schedule")
		if f.Err() != nil {
			return f.Err()
		}
		return s.Write(options)
	})
}
