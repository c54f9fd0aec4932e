package api

import (
	"moego/pkg/frame"
	"moego/pkg/scale"
	"moego/pkg/tensor"
)

// FastMNMajorStrides returns the strides that scales have in the MN-major TMA-aligned layout.
func FastMNMajorStrides(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		sf := f.Tensor("sf")
		if f.Err() != nil {
			return f.Err()
		}
		strides, err := scale.MNMajorStrides(&sf)
		f.Return(strides...)
		return err
	})
}

// FastTransformStep checks scales, and returns the scale.Step that brings them into the layout their device requires.
func FastTransformStep(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		t := scale.Transform{Scales: f.Tensor("sf"), MN: f.Int("mn"), K: f.Int("k")}
		t.Block = scale.Block{Rows: f.Int("an entry of the recipe"), ScaleK: f.Int("an entry of the recipe")}
		t.Stacked = !f.SkipNone()
		if t.Stacked {
			t.Groups = f.Int("num_groups")
		}
		t.DisableCast = f.Bool("disable_ue8m0_cast")
		if f.Err() != nil {
			return f.Err()
		}
		step, err := t.Step()
		f.Return(int(step))
		return err
	})
}

// FastPackedLayout returns the shape, and then the strides, of the tensor that PackScales fills.
func FastPackedLayout(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		packing := readPacking(&f)
		if f.Err() != nil {
			return f.Err()
		}
		shape, strides, err := packing.Layout()
		f.Return(shape...)
		f.Return(strides...)
		return err
	})
}

// PackScales packs scales into MN-major UE8M0 words.
func PackScales(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		packing, packed := readPacking(&f), f.Tensor("the result")
		if f.Err() != nil {
			return f.Err()
		}
		return packing.Run(&packed, f.Stream())
	})
}

func readPacking(f *frame.Frame) scale.Packing {
	p := scale.Packing{Scales: f.Tensor("sf")}
	p.Rows = p.Scales.Size(-2)
	if !f.SkipNone() {
		p.Rows = f.Int("mn")
	}
	p.RowsPerScale, p.Ends, p.Alignment = f.Int("an entry of the recipe"), f.OptionalTensor("psum_layout"), f.Int("the alignment")
	return p
}

// FastKGroupedShape returns the shape of the tensor that PackKGroupedScales fills.
func FastKGroupedShape(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		packing := readKGrouped(&f)
		if f.Err() != nil {
			return f.Err()
		}
		shape, err := packing.Shape()
		f.Return(shape...)
		return err
	})
}

// PackKGroupedScales packs each group's scales into UE8M0 words of its own.
func PackKGroupedScales(address int64) int64 {
	return frame.ServeInOrder(address, func(f frame.Frame) error {
		packing, packed := readKGrouped(&f), f.Tensor("the result")
		if f.Err() != nil {
			return f.Err()
		}
		return packing.Run(&packed, f.Stream())
	})
}

func readKGrouped(f *frame.Frame) scale.KGrouped {
	k := scale.KGrouped{Scales: f.Tensor("sf"), Groups: f.Tensor("grouped_layout")}
	sizes := f.Tensor("ks_cpu") // a frame holds no lists, so Python makes a contiguous int64 CPU tensor of it
	k.Sizes = tensor.Elements[int64](&sizes)
	k.KPerScale, k.Alignment, k.HasEnds = f.Int("gran_k"), f.Int("k_alignment"), f.Bool("use_psum_layout")
	k.KnownCompact = f.Bool("whether the scales are known to be compact")
	return k
}
