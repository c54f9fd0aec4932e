package api

import (
	"encoding/json"

	"moego/pkg/frame"
	"moego/pkg/gemm"
)

// FastGemm queues a GEMM if that takes no time, and returns whether it did. If not, the caller turns to Gemm.
func FastGemm(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error {
		var problem gemm.Problem
		var options gemm.Options
		if readGemm(&f, &problem, &options); f.Err() != nil {
			return f.Err()
		}
		done, err := gemm.TryRun(&problem, &options)
		f.ReturnBool(done)
		return err
	})
}

// Gemm runs a GEMM.
func Gemm(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error {
		var problem gemm.Problem
		var options gemm.Options
		if readGemm(&f, &problem, &options); f.Err() != nil {
			return f.Err()
		}
		return gemm.Run(&problem, &options)
	})
}

// GemmWithTile is Gemm with a last argument, one of GemmTiles in JSON, that overrides the planner.
func GemmWithTile(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error {
		var problem gemm.Problem
		options := gemm.Options{Tile: new(gemm.Tile)}
		readGemm(&f, &problem, &options)
		tile := f.Text("tile")
		if f.Err() != nil {
			return f.Err()
		}
		if err := json.Unmarshal([]byte(tile), options.Tile); err != nil {
			return err
		}
		return gemm.Run(&problem, &options)
	})
}

// GemmTiles returns, in JSON, every tile that the planner can choose.
func GemmTiles(address int64) int64 {
	return frame.Serve(address, func(f frame.Frame) error { return returnJSON(&f, gemm.Tiles) })
}

func readGemm(f *frame.Frame, p *gemm.Problem, o *gemm.Options) {
	p.A.Values, p.A.Scales = f.Tensor("a[0]"), f.Tensor("a[1]")
	p.B.Values, p.B.Scales = f.Tensor("b[0]"), f.Tensor("b[1]")
	p.D = f.Tensor("d")
	if p.Form = gemm.Form(f.Int("the form")); p.Form == gemm.Masked {
		p.Counts, p.ExpectedM = f.Tensor("masked_m"), f.Int("expected_m")
	}
	for i := range p.Recipe {
		p.Recipe[i] = f.Int("an entry of the recipe")
	}
	o.Limits = gemm.Limits{SMs: f.Int("num_sms"), RowMultiple: f.Int("a block multiple"), ColumnMultiple: f.Int("a block multiple")}
	o.Dependent, o.Stream = f.Bool("pdl"), f.Stream()
}
