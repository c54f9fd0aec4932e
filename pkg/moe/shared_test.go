package moe

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// validParts are FP8 routed experts, and two much wider BF16 shared ones.
func validParts() (routed, shared *Forward) {
	routed = validCall()
	routed.TopKWeights.DType = tensor.Float32
	routed.Tokens.Values = tensor.Of("x", make([]uint16, 5*144), tensor.BFloat16, 5, 144)
	shared = &Forward{Experts: Experts{
		GateUp: Weights{Values: tensor.Of("shared_gate_up", make([]uint16, 2*4096*144), tensor.BFloat16, 2, 4096, 144)},
		Down:   Weights{Values: tensor.Of("shared_down", make([]uint16, 2*144*2048), tensor.BFloat16, 2, 144, 2048)},
		Swiglu: gemm.Swiglu{Limit: 7},
	}}
	shared.Inputs = SharedInputs(&shared.Experts, &routed.Tokens, &tensor.View{})
	return routed, shared
}

func TestSharedExpertsAddNoOutputAndShareTheWorkspace(t *testing.T) {
	routed, shared := validParts()
	outputs, err := (&WithShared{Routed: routed, Shared: shared}).Plan(nil)
	require.NoError(t, err)
	require.Len(t, outputs, 2)
	assert.Same(t, &routed.Out, outputs[0])
	assert.Equal(t, max(routed.Workspace.Count(), shared.Workspace.Count()), outputs[1].Count())
}

func TestMistakesWithSharedExpertsAreNamed(t *testing.T) {
	for message, spoil := range map[string]func(routed, shared *Forward){
		"with AllExperts must have shape [5, 2]": func(_, s *Forward) { s.TopKIdx.Shape[1] = 3 },
		"w has shape [4, 2], but must have shape [5, 2]": func(_, s *Forward) {
			s.TopKWeights = described("w", tensor.Float32, 4, 2)
		},
		"w has dtype bfloat16, but must have dtype float32": func(_, s *Forward) {
			s.TopKWeights = described("w", tensor.BFloat16, 5, 2)
		},
		"addend has shape [5, 8], but must have shape [5, 144]": func(r, _ *Forward) {
			r.Addend = described("addend", tensor.BFloat16, 5, 8)
		},
	} {
		routed, shared := validParts()
		spoil(routed, shared)
		_, err := (&WithShared{Routed: routed, Shared: shared}).Plan(nil)
		require.ErrorContains(t, err, message)
	}

	_, shared := validParts()
	_, err := (&Backward{Experts: shared.Experts, Inputs: shared.Inputs}).Plan(nil)
	assert.ErrorContains(t, err, "TopKWeights is absent")
}
