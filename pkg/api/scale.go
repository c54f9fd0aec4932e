package api

import (
	"moego/pkg/cuda"
	"moego/pkg/frame"
	"moego/pkg/scale"
	"moego/pkg/tensor"
)

// FastMNMajorStrides returns the strides that scales have in the MN-major TMA-aligned layout.
func FastMNMajorStrides(address int64) int64 {
	return frame.Serve(address, func(a *struct{ SF tensor.View }) ([]int, error) { return scale.MNMajorStrides(&a.SF) })
}

type transformArguments struct {
	SF                      tensor.View
	MN, K                   int
	RowsPerScale, KPerScale int `name:"an entry of the recipe"`
	NumGroups               frame.Optional[int]
	DisableUE8M0Cast        bool
}

// FastTransformStep checks scales, and returns the scale.Step that brings them into the layout their device requires.
func FastTransformStep(address int64) int64 {
	return frame.Serve(address, func(a *transformArguments) (scale.Step, error) {
		transform := scale.Transform{
			Scales: a.SF, MN: a.MN, K: a.K, Block: scale.Block{Rows: a.RowsPerScale, ScaleK: a.KPerScale},
			Stacked: a.NumGroups.Present, Groups: a.NumGroups.Value, DisableCast: a.DisableUE8M0Cast,
		}
		return transform.Step()
	})
}

type scalePackingArguments struct {
	SF           tensor.View
	MN           frame.Optional[int] // by default, the rows of SF
	RowsPerScale int                 `name:"an entry of the recipe"`
	PsumLayout   tensor.View         `optional:"true"`
	Alignment    int
}

func (a *scalePackingArguments) packing() scale.Packing {
	p := scale.Packing{Scales: a.SF, Rows: a.SF.Size(-2), RowsPerScale: a.RowsPerScale, Ends: a.PsumLayout, Alignment: a.Alignment}
	if a.MN.Present {
		p.Rows = a.MN.Value
	}
	return p
}

// packedScales end the arguments of an entry that packs.
type packedScales struct {
	Packed tensor.View `name:"the result"`
	Stream frame.CurrentStream
}

// FastPackedLayout returns the shape and the strides of the tensor that PackScales fills.
func FastPackedLayout(address int64) int64 {
	type layout struct{ Shape, Strides []int }
	return frame.Serve(address, func(a *scalePackingArguments) (layout, error) {
		packing := a.packing()
		shape, strides, err := packing.Layout()
		return layout{shape, strides}, err
	})
}

// PackScales packs scales into MN-major UE8M0 words.
func PackScales(address int64) int64 {
	type arguments struct {
		scalePackingArguments
		packedScales
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		packing := a.packing()
		return frame.None{}, packing.Run(&a.Packed, cuda.Stream(a.Stream))
	})
}

type kGroupedPackingArguments struct {
	SF, GroupedLayout           tensor.View
	KSizes                      tensor.View `name:"ks_cpu"` // a frame holds no lists, so this is contiguous int64 on the CPU
	GranK, KAlignment           int
	UsePsumLayout, KnownCompact bool
}

func (a *kGroupedPackingArguments) packing() scale.KGrouped {
	return scale.KGrouped{
		Scales: a.SF, Groups: a.GroupedLayout, Sizes: tensor.Elements[int64](&a.KSizes), KPerScale: a.GranK,
		Alignment: a.KAlignment, HasEnds: a.UsePsumLayout, KnownCompact: a.KnownCompact,
	}
}

// FastKGroupedShape returns the shape of the tensor that PackKGroupedScales fills.
func FastKGroupedShape(address int64) int64 {
	return frame.Serve(address, func(a *kGroupedPackingArguments) ([]int, error) {
		packing := a.packing()
		return packing.Shape()
	})
}

// PackKGroupedScales packs each group's scales into UE8M0 words of its own.
func PackKGroupedScales(address int64) int64 {
	type arguments struct {
		kGroupedPackingArguments
		packedScales
	}
	return frame.Serve(address, func(a *arguments) (frame.None, error) {
		packing := a.packing()
		return frame.None{}, packing.Run(&a.Packed, cuda.Stream(a.Stream))
	})
}
