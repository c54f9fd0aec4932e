package api

import (
	"encoding/json"

	"moego/pkg/frame"
	"moego/pkg/hyper"
)

func readPrenorm(f *frame.Frame) (p hyper.Problem, o hyper.Options) {
	p = hyper.Problem{A: f.Tensor("a"), B: f.Tensor("b"), D: f.Tensor("d"), Squares: f.Tensor("sqr_sum")}
	p.IsSplit = !f.SkipNone()
	if p.IsSplit {
		p.Splits = f.Int("num_splits")
	}
	return p, hyper.Options{SMs: f.Int("num_sms"), Dependent: f.Bool("pdl"), CompileOnly: f.Bool("the compile mode"), Stream: f.Stream()}
}

// FastPrenormGemm queues the hyper-connection's GEMM if that takes no time, and says whether it did.
func FastPrenormGemm(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		problem, options := readPrenorm(&f)
		if f.Err() != nil {
			return f.Err()
		}
		done, err := problem.TryRun(&options)
		f.ReturnBool(done)
		return err
	})
}

// PrenormGemm runs it. After FastPrenormGemm's arguments it takes a tile in JSON that overrides the planner.
func PrenormGemm(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		problem, options := readPrenorm(&f)
		if !f.SkipNone() {
			if err := json.Unmarshal([]byte(f.Text("the tile")), &options.Tile); err != nil {
				return err
			}
		}
		if f.Err() != nil {
			return f.Err()
		}
		return problem.Run(&options)
	})
}
