package moe

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// described has one element of memory, since the checks read none.
func described(name string, dtype tensor.DType, shape ...int) tensor.View {
	return tensor.Of(name, []int64{0}, dtype, shape...)
}

func validCall() *Forward {
	return &Forward{
		Experts: Experts{
			GateUp: Weights{described("gate_up", tensor.E4M3, 3, 256, 144), described("gate_up[1]", tensor.Float32, 3, 2, 2)},
			Down:   Weights{described("down", tensor.E4M3, 3, 144, 128), described("down[1]", tensor.Float32, 3, 2, 1)},
			Swiglu: gemm.Swiglu{Limit: 7},
		},
		Inputs: Inputs{
			Tokens:      Rows{Values: described("x", tensor.BFloat16, 5, 144)},
			TopKIdx:     described("topk_idx", tensor.Int32, 5, 2),
			TopKWeights: described("topk_weights", tensor.BFloat16, 5, 2),
		},
	}
}

func TestAValidCallPassesWithoutAllocating(t *testing.T) {
	call := validCall()
	require.NoError(t, call.Check(&call.Experts))
	assert.Zero(t, testing.AllocsPerRun(10, func() { _ = call.Check(&call.Experts) }))
}

func TestMistakesInACallAreNamed(t *testing.T) {
	for message, spoil := range map[string]func(*Forward){
		"down[1] has shape [3, 1, 1], but must have shape [3, 2, 1]": func(c *Forward) { c.Experts.Down.Scales.Shape[1] = 1 },
		"gate_up[1] is on cuda:0, but must be on cpu like down":      func(c *Forward) { c.Experts.GateUp.Scales.Device = 0 },
		"down has dtype float8_e4m3fn, but must have dtype bfloat16": func(c *Forward) { c.Experts.Down.Scales = tensor.View{} },
		"to go with down must be float8_e4m3fn [3, 256, 144]":        func(c *Forward) { c.Experts.GateUp.Values.Shape[2] = 160 },
		"clamp is 0, but must be positive":                           func(c *Forward) { c.Experts.Swiglu.Limit = 0 },
		"x is on cuda:1, but must be on cpu like the experts":        func(c *Forward) { c.Tokens.Values.Device = 1 },
		"the last size of x is 128, but must be 144":                 func(c *Forward) { c.Tokens.Values.Shape[1] = 128 },
		"topk_idx has dtype uint8, but must have dtype int32 or":     func(c *Forward) { c.TopKIdx.DType = tensor.Uint8 },
		"topk_idx has shape [4, 2], but must have shape [5, 2]":      func(c *Forward) { c.TopKIdx.Shape[0] = 4 },
		"topk_weights has dtype bool, but must have a floating":      func(c *Forward) { c.TopKWeights.DType = tensor.Bool },
		"topk_weights is on cuda:0, but must be on cpu":              func(c *Forward) { c.TopKWeights.Device = 0 },
	} {
		call := validCall()
		spoil(call)
		assert.ErrorContains(t, call.Check(&call.Experts), message)
	}
}

func TestMistakesInAFormAreNamed(t *testing.T) {
	for message, form := range map[string]Form{
		"to go with down must be float8_e4m3fn [3, 128, 144]":    {Ungated: true},
		"but transposed weights must have dtype bfloat16":        {Transposed: true},
		"function is 5, but must be from 0 to 4":                 {Function: ReLU2 + 1},
		"up_softcap is -1, but neither may be negative":          {UpCap: -1},
		"but then its function must be SiLU":                     {Function: GELU, GateCap: 4},
		"bias has shape [3, 128], but must have shape [3, 256]":  {GateUpBias: described("bias", tensor.Float32, 3, 128)},
		"bias has dtype int32, but must have dtype bfloat16 or":  {DownBias: described("bias", tensor.Int32, 3, 144)},
		"norm_weight has shape [128], but must have shape [144]": {NormWeight: described("norm_weight", tensor.BFloat16, 128)},
	} {
		call := validCall()
		call.Experts.Form = &form
		assert.ErrorContains(t, call.Check(&call.Experts), message)
	}
}
