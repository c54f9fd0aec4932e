package api

import (
	"cmp"
	"encoding/json"
	"fmt"

	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// FastGemm queues a GEMM if that takes no time. If not, it returns the bytes of workspace that Gemm needs.
func FastGemm(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var problem gemm.Problem
		var options gemm.Options
		if err := readGemm(&f, &problem, &options); err != nil {
			return err
		}
		done, workspaceBytes, err := gemm.TryRun(&problem, &options)
		if !done {
			f.Return(workspaceBytes)
		}
		return err
	})
}

// Gemm runs a GEMM. After FastGemm's arguments it takes a workspace, and a tile in JSON that overrides the planner.
func Gemm(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var problem gemm.Problem
		var options gemm.Options
		if err := readGemm(&f, &problem, &options); err != nil {
			return err
		}
		options.Workspace = f.OptionalTensor("the workspace")
		if !f.SkipNone() {
			if err := json.Unmarshal([]byte(f.Text("the tile")), &options.Tile); err != nil {
				return err
			}
		}
		return gemm.Run(&problem, &options)
	})
}

// FastSignalGrid takes FastGemm's arguments, and returns gemm.SignalGrid.
func FastSignalGrid(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var problem gemm.Problem
		var options gemm.Options
		if err := readGemm(&f, &problem, &options); err != nil {
			return err
		}
		tileRows, tiles, err := gemm.SignalGrid(&problem, &options)
		f.Return(tileRows, tiles)
		return err
	})
}

// GemmTiles takes a format in JSON, and returns every tile that the planner can choose for it.
func GemmTiles(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		var format gemm.Format
		if err := json.Unmarshal([]byte(f.Text("the format")), &format); err != nil {
			return err
		}
		return returnJSON(&f, format.Tiles())
	})
}

// The twins of the flags in moego/_runtime/gemm.py.
const (
	quantised = 1 << iota
	transposesA
	transposesAScales
	transposesB
	transposesBScales
	zeroesGaps
	gated
	oneBlockPerSM
	signals
	shuffledBScales
	nvfp4A
	hasAlpha
	knownCompact
)

// readMatrices reads a tensor, and transposes it if the caller holds it the other way round.
func readMatrices(f *frame.Frame, name string, transposed bool) tensor.View {
	view := f.Tensor(name)
	if transposed && view.Dims >= 2 {
		view = view.Transposed()
		view.Name = name + ".mT"
	}
	return view
}

// readNVFP4 takes what has been read as A for a dispatch's NVFP4 rows, and B too unless it is FP8. It then reads
// alpha, which comes in place of a recipe.
func readNVFP4(f *frame.Frame, p *gemm.Problem) (err error) {
	p.DeviceAlpha = f.OptionalTensor("alpha")
	if f.Err() != nil {
		return f.Err()
	}
	if p.A, err = gemm.NVFP4Operand(&p.A.Values, &p.A.Scales); err == nil && p.B.Values.DType == tensor.Uint8 {
		p.B, err = gemm.NVFP4Operand(&p.B.Values, &p.B.Scales)
	}
	return err
}

func readGemm(f *frame.Frame, p *gemm.Problem, o *gemm.Options) (err error) {
	flags := f.Int("the flags")
	if flags&quantised != 0 {
		p.A = gemm.Operand{Values: readMatrices(f, "a[0]", flags&transposesA != 0), Scales: readMatrices(f, "a[1]", flags&transposesAScales != 0)}
		p.B = gemm.Operand{Values: readMatrices(f, "b[0]", flags&transposesB != 0), Scales: readMatrices(f, "b[1]", flags&transposesBScales != 0)}
		p.B.Shuffled = flags&shuffledBScales != 0
		if flags&nvfp4A != 0 {
			err = readNVFP4(f, p)
		} else if !f.SkipNone() {
			for i := range p.Recipe {
				p.Recipe[i] = f.Int("an entry of the recipe")
				if p.Recipe[i] < 1 {
					err = fmt.Errorf("an entry of the recipe is %d, but must be positive", p.Recipe[i])
				}
			}
		}
	} else {
		p.A.Values, p.B.Values = readMatrices(f, "a", flags&transposesA != 0), readMatrices(f, "b", flags&transposesB != 0)
	}
	p.D, p.C = f.Tensor("d"), f.OptionalTensor("c")

	p.Form = gemm.Form(f.Int("the form"))
	if p.Form.HasLayout() {
		name := cmp.Or([gemm.PackedKGrouped + 1]string{gemm.Masked: "masked_m", gemm.Offsets: "offsets"}[p.Form], "grouped_layout")
		if p.Form != gemm.PackedKGrouped || !f.SkipNone() {
			p.Layout = f.Tensor(name)
		}
		p.ExpectedM, p.ZeroesGaps = f.Int("expected_m"), flags&zeroesGaps != 0
	}
	if p.Form >= gemm.KGrouped && p.Form.HasLayout() {
		var kSizes []int
		if text := f.Text("ks_cpu"); json.Unmarshal([]byte(text), &kSizes) != nil {
			err = fmt.Errorf("ks_cpu is %s, but must be a list of 64-bit ints", text)
		}
		p.HostKSizes, p.KnownCompact = kSizes, flags&knownCompact != 0
	}

	if flags&hasAlpha != 0 {
		p.Alpha = gemm.Alpha{On: true, Value: float32(f.Float("alpha"))}
	}

	if flags&gated != 0 {
		p.Gating = gemm.Gating{On: true, Limit: float32(f.Float("clamp")), RoundsScales: f.Bool("round_scale")}
		if flags&quantised != 0 {
			p.D.Name, p.Gating.Scales = "d[0]", f.Tensor("d[1]")
		}
	}

	maxColumns := 0
	if flags&signals != 0 {
		p.Signals, maxColumns = f.Tensor("signal"), f.Int("max_block_n")
	}

	p.Alignment, o.OneBlockPerSM = f.Int("the alignment"), flags&oneBlockPerSM != 0
	o.Limits = gemm.Limits{SMs: f.Int("num_sms"), RowMultiple: f.Int("a block multiple"), ColumnMultiple: f.Int("a block multiple"), MaxColumns: maxColumns}
	o.Dependent, o.CompileOnly, o.Stream = f.Bool("pdl"), f.Bool("the compile mode"), f.Stream()
	return cmp.Or(f.Err(), err)
}
