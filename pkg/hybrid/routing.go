package hybrid

import (
	"fmt"
	"math"
	"slices"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

// A token with more experts than there are top-k slots gets the id TooManyExperts + token<<CountBits + its experts. That
// is out of range, so the dispatch fails on every rank, and needs no wait or fault record of its own.
//
//python:export HYBRID_
const (
	TooManyExperts = 1 << 48
	CountBits      = 16
)

var (
	int16Type = tensor.DTypeOf(0, 16, 1)

	badID = fault.Define(func(token int, slot uint32) error {
		return fmt.Errorf("topk_idx[%d, %d] of indices_to_map is out of range, but must be -1 or from 0 to num_of_experts - 1", token, slot)
	})
)

// Routing is some tokens' choices of experts, in either form.
type Routing struct {
	Device          tensor.Device
	Tokens, Experts int

	Map, Probs   tensor.View // [tokens][experts]
	IDs, Weights tensor.View // [tokens][topk]
}

func (r *Routing) check(c *tensor.Check) {
	c.Range("the number of experts", r.Experts, 1, ep.MaxExperts)
	if r.Map.Present() {
		c.Dense(&r.Map, tensor.Bool, r.Tokens, r.Experts)
	}
	if r.Probs.Present() {
		c.Dense(&r.Probs, tensor.Float32, r.Tokens, r.Experts)
	}
	if r.IDs.Present() {
		dtype := tensor.Int64
		if r.IDs.DType == int16Type || r.IDs.DType == tensor.Int32 {
			dtype = r.IDs.DType
		}
		c.Dense(&r.IDs, dtype, r.Tokens, r.IDs.Size(-1))
		c.Range("top-k, the last size of topk_idx,", r.IDs.Size(-1), 1, ep.MaxTopK)
	}
	if r.Weights.Present() {
		c.Dense(&r.Weights, tensor.Float32, r.Tokens, r.IDs.Size(-1))
	}
}

func (r *Routing) id(token, slot int) int64 {
	switch at := r.IDs.At(0, token, slot); r.IDs.DType {
	case int16Type:
		return int64(*(*int16)(at))
	case tensor.Int32:
		return int64(*(*int32)(at))
	default:
		return *(*int64)(at)
	}
}

func (r *Routing) isExpert(id int64) bool { return id >= 0 && id < int64(r.Experts) }

// choices is the twin of Choice in routing.cu, for all of a token's slots.
func (r *Routing) choices(token int) (ids []int64, weights []float32) {
	topK := r.IDs.Size(-1)
	ids, weights = slices.Repeat([]int64{-1}, topK), make([]float32, topK)
	copy(weights, rowOf[float32](&r.Weights, token, topK))
	for slot := range ids {
		id := r.id(token, slot)
		switch first := slices.Index(ids, id); {
		case id == -1:
			weights[slot] = 0
		case first >= 0:
			weights[first] += weights[slot]
			weights[slot] = 0
		default:
			ids[slot] = id
		}
	}
	return ids, weights
}

// Select makes the top-k slots that a dispatch takes, in which no expert is named twice. It is given a Map or IDs, and
// optionally Probs or, with IDs, Weights.
type Select struct {
	Routing
	outIDs, outWeights tensor.View
}

// Plan gives a Map as many slots as the exchange allows, since only the device knows how many its tokens need.
func (s *Select) Plan() ([]*tensor.View, error) {
	c, out, topK := tensor.CheckOn(s.Device, "the buffer"), outputs{device: s.Device}, s.IDs.Size(-1)
	switch {
	case s.Map.Present() == s.IDs.Present():
		c.Failf("routing_map and topk_idx are both given or both None, but exactly one must be given")
	case s.Weights.Present() && (s.Map.Present() || s.Probs.Present()):
		c.Failf("topk_weights is given, but must be None with routing_map or probs")
	case s.Map.Present():
		topK = min(s.Experts, ep.MaxTopK)
	}
	s.check(&c)
	out.add(&s.outIDs, "topk_idx", tensor.Int64, s.Tokens, topK)
	if s.Probs.Present() || s.Weights.Present() {
		out.add(&s.outWeights, "weights", tensor.Float32, s.Tokens, topK)
	}
	return out.views, c.Err
}

// Run leaves ids that are out of range for the dispatch to report.
func (s *Select) Run(stream cuda.Stream) error {
	if s.Device != tensor.CPU {
		return s.runOnGPU(stream)
	}
	topK := s.outIDs.Size(-1)
	for token := range s.Tokens {
		ids, weights := s.slotsOf(token, topK)
		for slot, id := range ids {
			if s.Probs.Present() && s.isExpert(id) {
				weights[slot] = rowOf[float32](&s.Probs, token, s.Experts)[id]
			}
		}
		copy(rowOf[int64](&s.outIDs, token, topK), ids)
		copy(rowOf[float32](&s.outWeights, token, topK), weights)
	}
	return nil
}

func (s *Select) slotsOf(token, topK int) (ids []int64, weights []float32) {
	if s.IDs.Present() {
		return s.choices(token)
	}
	for expert, chosen := range rowOf[uint8](&s.Map, token, s.Experts) {
		if chosen != 0 {
			ids = append(ids, int64(expert))
		}
	}
	if len(ids) > topK {
		ids[0] = int64(TooManyExperts + token<<CountBits + len(ids))
	}
	for len(ids) < topK {
		ids = append(ids, -1)
	}
	return ids[:topK], make([]float32, topK)
}

// Scatter turns Weights, if there are any, into Probs. A token with an id out of range gets NaN for all of them.
type Scatter struct {
	Routing
	// MakesMap also turns the IDs into a Map. They are then the user's, so one that is out of range is reported.
	MakesMap bool
}

// Plan describes the Map and the Probs.
func (s *Scatter) Plan() ([]*tensor.View, error) {
	c, out := tensor.CheckOn(s.Device, s.IDs.Name), outputs{device: s.Device}
	s.check(&c)
	if s.MakesMap {
		out.add(&s.Map, "routing_map", tensor.Bool, s.Tokens, s.Experts)
	}
	if s.Weights.Present() {
		out.add(&s.Probs, "probs", tensor.Float32, s.Tokens, s.Experts)
	}
	return out.views, c.Err
}

// Run fills them in.
func (s *Scatter) Run(stream cuda.Stream) error {
	if s.Device != tensor.CPU {
		return s.runOnGPU(stream)
	}
	for token := range s.Tokens {
		ids, weights := s.choices(token)
		bad := slices.IndexFunc(ids, func(id int64) bool { return id != -1 && !s.isExpert(id) })
		if bad >= 0 && s.MakesMap {
			return badID.Err(token, uint32(bad))
		}
		chosen, probs := make([]bool, s.Experts), make([]float32, s.Experts)
		for slot, id := range ids {
			if s.isExpert(id) {
				chosen[id], probs[id] = true, weights[slot]
			}
		}
		if bad >= 0 {
			probs = slices.Repeat([]float32{float32(math.NaN())}, s.Experts)
		}
		copy(rowOf[bool](&s.Map, token, s.Experts), chosen)
		copy(rowOf[float32](&s.Probs, token, s.Experts), probs)
	}
	return nil
}
