package ep

import (
	"errors"

	"moego/pkg/nvfp4"
	"moego/pkg/scale"
	"moego/pkg/tensor"
)

// Format is what dispatch sends rows as. It is the twin of Format in formats.cuh.
type Format int32

// The formats.
const (
	BF16               Format = iota
	FP8                       // E4M3 with an FP32 scale for each 128 values
	FP8PowersOfTwo            // the same, with scales rounded up to powers of two
	FP8PackedExponents        // the same again, with the scales delivered as four exponent bytes to a word
	NVFP4                     // E2M1 with an E4M3 scale for each 16 values, and one global scale
	NVFP4Exponents            // E2M1 with an exponent byte for each 16 values
)

var formatNames = [...]string{"BF16", "FP8", "FP8 with round_scale", "FP8 with use_ue8m0", "NVFP4", "NVFP4 with use_ue8m0_for_sf"}

// Flags are those of low_latency_dispatch. The second and third mean nothing without the first, nor the last without
// the fourth.
type Flags struct{ UseFP8, RoundScale, UseUE8M0, UseNVFP4, UseUE8M0ForSF bool }

// Format is the one that the flags ask for.
func (f Flags) Format() (Format, error) {
	switch {
	case f.UseNVFP4 && f.UseFP8:
		return 0, errors.New("use_nvfp4 is True, but then use_fp8, which defaults to True, must be False")
	case f.UseNVFP4 && f.UseUE8M0ForSF:
		return NVFP4Exponents, nil
	case f.UseNVFP4:
		return NVFP4, nil
	case !f.UseFP8:
		return BF16, nil
	case f.UseUE8M0 && !f.RoundScale:
		return 0, errors.New("use_ue8m0 is True, but then round_scale must be True too")
	case f.UseUE8M0:
		return FP8PackedExponents, nil
	case f.RoundScale:
		return FP8PowersOfTwo, nil
	}
	return FP8, nil
}

func (f Format) isNVFP4() bool { return f >= NVFP4 }

// family is how the names of the format's kernels end.
func (f Format) family() string {
	switch {
	case f == BF16:
		return "bf16"
	case f.isNVFP4():
		return "nvfp4"
	}
	return "fp8"
}

// bytes is the size of a row on its way: its values, and then its scales.
func (f Format) bytes(hidden int) (values, scales int) {
	switch {
	case f == BF16:
		return 2 * hidden, 0
	case f.isNVFP4():
		return hidden / 2, hidden / nvfp4.BlockChannels
	}
	return hidden, 4 * tensor.CeilDiv(hidden, scaleBlock)
}

// checkHidden requires rows of whole vectors, and in NVFP4 whole words of scales.
func (f Format) checkHidden(c *tensor.Check, hidden int) {
	switch {
	case f.isNVFP4():
		c.Multiple("with use_nvfp4, the last size of x", hidden, nvfp4.GroupChannels)
	case f != BF16:
		c.Multiple("with use_fp8, the last size of x", hidden, tensor.VectorBytes)
	}
}

func (s Shape) nvfp4Layout(format Format) nvfp4.Layout {
	return nvfp4.Layout{Matrices: s.LocalExperts(), Rows: s.ExpertRows(), Channels: s.Hidden, Exponents: format == NVFP4Exponents}
}

// ScalePitch is the distance between the columns of an expert's FP8 scales.
func (s Shape) ScalePitch() int { return scale.Pitch(s.ExpertRows()) }

// ScaleWords is the number of 4-byte words that hold one delivered row's scales.
func (s Shape) ScaleWords(format Format) int {
	_, bytes := format.bytes(s.Hidden)
	if format == FP8PackedExponents {
		return tensor.CeilDiv(bytes/4, 4)
	}
	return bytes / 4
}

func (s Shape) checkDelivered(c *tensor.Check, format Format, rows, scales *tensor.View) {
	switch {
	case format.isNVFP4():
		s.nvfp4Layout(format).Check(c, rows, scales)
		return
	case format == BF16:
		c.Dense(rows, tensor.BFloat16, s.LocalExperts(), s.ExpertRows(), s.Hidden)
	default:
		words, dtype := s.ScaleWords(format), tensor.Float32
		if format == FP8PackedExponents {
			dtype = tensor.Int32
		}
		c.Dense(rows, tensor.E4M3, s.LocalExperts(), s.ExpertRows(), s.Hidden)
		c.Shape(scales, dtype, s.LocalExperts(), s.ExpertRows(), words)
		c.Strides(scales, words*s.ScalePitch(), 1, s.ScalePitch())
	}
	c.AlignedRows(rows)
}
