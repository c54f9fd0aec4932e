package api

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"

	"moego/kernels/cpu"
	"moego/pkg/frame"
	"moego/pkg/gemm"
	"moego/pkg/moe"
	"moego/pkg/tensor"
)

// formInputs are all None for SwiGLU experts without biases.
type formInputs struct {
	Form       frame.Optional[string] // a moego.ExpertForm, in JSON
	GateUpBias tensor.View            `optional:"true"`
	DownBias   tensor.View            `optional:"true"`
	NormWeight tensor.View            `optional:"true"`
}

// expertForm is moego.ExpertForm.
type expertForm struct {
	Activation           string  `json:"activation"`
	Gated                bool    `json:"gated"`
	Interleaved          bool    `json:"interleaved"`
	Transposed           bool    `json:"transposed"`
	Alpha                float32 `json:"alpha"`
	Beta                 float32 `json:"beta"`
	ClampAfterActivation bool    `json:"clamp_after_activation"`
	GateSoftcap          float32 `json:"gate_softcap"`
	UpSoftcap            float32 `json:"up_softcap"`
	NormEps              float32 `json:"norm_eps"`
	NormOffset           float32 `json:"norm_offset"`
	NormScalesInput      bool    `json:"norm_scales_input"`
}

var functions = map[string]moe.Function{"silu": moe.SiLU, "gelu": moe.GELU, "gelu_tanh": moe.GELUTanh, "relu": moe.ReLU, "relu2": moe.ReLU2}

// parsedForms spares each call several microseconds. A program has few forms.
var parsedForms sync.Map

func parseForm(text string) (*expertForm, error) {
	if known, ok := parsedForms.Load(text); ok {
		return known.(*expertForm), nil
	}
	form, decoder := &expertForm{Activation: "silu", Gated: true}, json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(form); err != nil {
		return nil, fmt.Errorf("form is %q, but must be an ExpertForm in JSON: %w", text, err)
	}
	if _, ok := functions[form.Activation]; !ok {
		return nil, fmt.Errorf("the form's activation is %q, but must be silu, gelu, gelu_tanh, relu or relu2", form.Activation)
	}
	parsedForms.Store(strings.Clone(text), form)
	return form, nil
}

// applyTo takes experts that have their weights as they are stored. Shared ones get no biases and no norm.
func (a *formInputs) applyTo(e *moe.Experts, limit float64, areShared bool) error {
	e.Swiglu, e.Form = gemm.Swiglu{Limit: float32(limit)}, nil
	if !a.Form.Present && !a.GateUpBias.Present() && !a.DownBias.Present() && !a.NormWeight.Present() {
		return nil
	}
	given, err := parseForm(a.Form.Value)
	if err != nil {
		return err
	}
	e.Swiglu.Beta, e.Swiglu.LimitsSilu = given.Beta, given.ClampAfterActivation
	if given.Alpha != 1 { // or SwiGLU would not be taken for plain
		e.Swiglu.Alpha = given.Alpha
	}
	e.Form = &moe.Form{
		Function: functions[given.Activation], Ungated: !given.Gated, Alternates: given.Interleaved, Transposed: given.Transposed,
		GateCap: given.GateSoftcap, UpCap: given.UpSoftcap,
		Norm: cpu.NormForm{Epsilon: given.NormEps, Offset: given.NormOffset, ScalesInput: given.NormScalesInput},
	}
	if !areShared {
		e.Form.GateUpBias, e.Form.DownBias, e.Form.NormWeight = a.GateUpBias, a.DownBias, a.NormWeight
	}
	for _, weights := range [...]*tensor.View{&e.GateUp.Values, &e.Down.Values} {
		if given.Transposed && weights.Dims == 3 { // any others fail their check
			*weights = weights.Transposed()
		}
	}
	return nil
}
