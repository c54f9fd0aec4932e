package api

import (
	"cmp"
	"encoding/json"
	"fmt"

	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// gemmArguments serve every form. What a call does not use is None.
type gemmArguments struct {
	operandArguments

	Form          gemm.Form
	GroupedLayout tensor.View `optional:"true"`
	ExpectedM     int
	KSizes        frame.Optional[string] `name:"ks_cpu"` // a JSON list

	Alpha       frame.Optional[float64]
	DeviceAlpha tensor.View `name:"alpha" optional:"true"`

	Clamp      frame.Optional[float64] // asks for SwiGLU
	RoundScale bool
	DScales    tensor.View `name:"d[1]" optional:"true"`

	Signal    tensor.View         `optional:"true"`
	MaxBlockN frame.Optional[int] // asks for signals

	Alignment int
	gemmSettings
}

// Rename also gives the layout the name that it has in the call's form.
func (a *gemmArguments) Rename(name string) string {
	if name == "grouped_layout" {
		return a.layoutName()
	}
	return a.operandArguments.Rename(name)
}

func (a *gemmArguments) layoutName() string {
	switch a.Form {
	case gemm.Masked:
		return "masked_m"
	case gemm.Offsets:
		return "offsets"
	}
	return "grouped_layout"
}

// describe fills a zero problem and zero options. They are too large to return by value in every launch.
func (a *gemmArguments) describe(p *gemm.Problem, o *gemm.Options) error {
	a.setOptions(o)
	o.OneBlockPerSM, o.Limits.MaxColumns = a.has(oneBlockPerSM), a.MaxBlockN.Value
	p.Form, p.Alignment = a.Form, a.Alignment
	p.Alpha = gemm.Alpha{On: a.Alpha.Present, Value: float32(a.Alpha.Value)}
	if a.DeviceAlpha.Present() {
		p.DeviceAlpha = a.DeviceAlpha
	}
	return cmp.Or(a.setOperands(p), a.setGroups(p), a.setGating(p), a.setSignals(p))
}

func (a *gemmArguments) setGroups(p *gemm.Problem) error {
	if !a.Form.HasLayout() {
		return nil
	}
	p.ExpectedM, p.ZeroesGaps, p.KnownCompact = a.ExpectedM, a.has(zeroGaps), a.has(knownCompact)
	if a.GroupedLayout.Present() {
		p.Layout = a.GroupedLayout
		p.Layout.Name = a.layoutName()
	} else if a.Form != gemm.PackedKGrouped {
		return frame.Require(&a.GroupedLayout, a.layoutName())
	}
	if !a.KSizes.Present {
		return nil
	}
	var kSizes []int // apart from the problem, which decoding would move to the heap
	if json.Unmarshal([]byte(a.KSizes.Value), &kSizes) != nil {
		return fmt.Errorf("ks_cpu is %s, but must be a list of 64-bit ints", a.KSizes.Value)
	}
	p.HostKSizes = kSizes
	return nil
}

func (a *gemmArguments) setGating(p *gemm.Problem) error {
	if !a.Clamp.Present {
		return nil
	}
	p.Gating = gemm.Gating{On: true, Swiglu: gemm.Swiglu{Limit: float32(a.Clamp.Value)}, RoundsScales: a.RoundScale}
	if !a.has(quantised) {
		return nil
	}
	p.D.Name, p.Gating.Scales = "d[0]", a.DScales
	return frame.Require(&a.DScales, "d[1]")
}

func (a *gemmArguments) setSignals(p *gemm.Problem) error {
	if !a.MaxBlockN.Present {
		return nil
	}
	p.Signals = a.Signal
	return frame.Require(&a.Signal, "signal")
}

// FastGemm queues a GEMM if that takes no time. If not, it returns the bytes of workspace that Gemm needs.
func FastGemm(address int64) int64 {
	return frame.Serve(address, func(a *gemmArguments) (frame.Optional[int], error) {
		var problem gemm.Problem
		var options gemm.Options
		if err := a.describe(&problem, &options); err != nil {
			return frame.Optional[int]{}, err
		}
		return workspaceUnless(gemm.TryRun(&problem, &options))
	})
}

// Gemm runs a GEMM. The tile, in JSON, overrides the planner.
func Gemm(address int64) int64 {
	type arguments struct {
		gemmArguments
		Workspace tensor.View `name:"the workspace" optional:"true"`
		Tile      frame.Optional[string]
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		var problem gemm.Problem
		options := gemm.Options{Workspace: a.Workspace}
		if err := cmp.Or(a.describe(&problem, &options), fromOptionalJSON(a.Tile, &options.Tile)); err != nil {
			return frame.None{}, err
		}
		return frame.None{}, gemm.Run(&problem, &options)
	})
}

// FastSignalGrid returns the rows of a GEMM's tiles, and how many tiles signal for those rows.
func FastSignalGrid(address int64) int64 {
	type signalGrid struct{ TileRows, Tiles int }
	return frame.Serve(address, func(a *gemmArguments) (grid signalGrid, err error) {
		var problem gemm.Problem
		var options gemm.Options
		if err := a.describe(&problem, &options); err != nil {
			return grid, err
		}
		grid.TileRows, grid.Tiles, err = gemm.SignalGrid(&problem, &options)
		return grid, err
	})
}

// GemmTiles returns every tile that the planner can choose for a format. Both are in JSON.
func GemmTiles(address int64) int64 {
	return frame.Serve(address, func(a *struct{ Format string }) (string, error) {
		var format gemm.Format
		if err := json.Unmarshal([]byte(a.Format), &format); err != nil {
			return "", err
		}
		return asJSON(format.Tiles())
	})
}
