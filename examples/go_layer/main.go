// Command go_layer runs an MoE layer on the CPU with no Python: first whole, and then with its experts split between two
// ranks.
//
//	go run ./examples/go_layer
package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
	"unsafe"

	"moego/pkg/ep"
	"moego/pkg/gemm"
	"moego/pkg/moe"
	"moego/pkg/tensor"
	"moego/pkg/topology"
)

const ranks, tokens, experts, topK, hidden, intermediate = 2, 16, 8, 2, 128, 64

// layer has the weights and one batch. Go has no BF16 type, so a uint16 holds the bits.
type layer struct {
	gateUp      []uint16  // [experts][2 * intermediate][hidden]: an expert's gate rows, and then its up rows
	down        []uint16  // [experts][hidden][intermediate]
	x           []uint16  // [tokens][hidden]
	topKIdx     []int64   // [tokens][topK]
	topKWeights []float32 // [tokens][topK]
}

func widen(bf16 uint16) float64 { return float64(math.Float32frombits(uint32(bf16) << 16)) }

func randomLayer() *layer {
	draw := rand.New(rand.NewPCG(1, 2))
	normal := func(count int, deviation float64) []uint16 {
		values := make([]uint16, count)
		for i := range values {
			values[i] = uint16(math.Float32bits(float32(deviation*draw.NormFloat64())) >> 16)
		}
		return values
	}
	l := &layer{gateUp: normal(experts*2*intermediate*hidden, 0.1), down: normal(experts*hidden*intermediate, 0.1), x: normal(tokens*hidden, 1)}
	for range tokens { // in place of a router
		for _, expert := range draw.Perm(experts)[:topK] {
			l.topKIdx, l.topKWeights = append(l.topKIdx, int64(expert)), append(l.topKWeights, draw.Float32())
		}
	}
	return l
}

// share describes one of some equal parts of the experts and of the tokens. A view points into its slice without copying,
// and so keeps it alive.
func (l *layer) share(part, parts int) *moe.Forward {
	e, t := experts/parts, tokens/parts
	return &moe.Forward{
		Experts: moe.Experts{
			GateUp: moe.Weights{Values: tensor.Of("gate_up", l.gateUp[part*len(l.gateUp)/parts:], tensor.BFloat16, e, 2*intermediate, hidden)},
			Down:   moe.Weights{Values: tensor.Of("down", l.down[part*len(l.down)/parts:], tensor.BFloat16, e, hidden, intermediate)},
			Swiglu: gemm.Swiglu{Limit: float32(math.Inf(1))}, // SwiGLU is not clamped
		},
		Inputs: moe.Inputs{
			Tokens:      moe.Rows{Values: tensor.Of("x", l.x[part*t*hidden:], tensor.BFloat16, t, hidden)},
			TopKIdx:     tensor.Of("topk_idx", l.topKIdx[part*t*topK:], tensor.Int64, t, topK),
			TopKWeights: tensor.Of("topk_weights", l.topKWeights[part*t*topK:], tensor.Float32, t, topK),
		},
	}
}

// allocator gives memory to the tensors that moego describes. A client of ranks on several hosts would also move bytes.
type allocator struct{}

func (allocator) Serve(request *ep.Request) error {
	for _, view := range request.Tensors {
		memory := make([]byte, view.SpanBytes()+tensor.VectorBytes)
		padding := -uintptr(unsafe.Pointer(&memory[0])) % tensor.VectorBytes // rows must start on 16 bytes
		view.Data = unsafe.Pointer(&memory[padding])
	}
	return nil
}

// runWhole returns each token's weighted sum of its experts' results: [tokens][hidden].
func runWhole(l *layer) ([]uint16, error) {
	forward := l.share(0, 1)
	err := moe.Run(forward, allocator{})
	return tensor.Elements[uint16](&forward.Out), err
}

// runSplit does the same with a goroutine for each rank. Ranks that are processes would send each other their sites and
// their offers.
func runSplit(l *layer) ([]uint16, error) {
	site, err := ep.Locate(tensor.CPU)
	if err != nil {
		return nil, err
	}
	sites, buffers, offers := slices.Repeat([]topology.Site{site}, ranks), make([]*ep.Buffer, ranks), make([]ep.Offer, ranks)
	for rank := range ranks {
		buffer, err := ep.NewBuffer(ep.Config{Rank: rank, Ranks: ranks, Device: tensor.CPU, RingBytes: 1 << 20, Timeout: time.Minute}, sites)
		if err != nil {
			return nil, err
		}
		defer func() { _ = buffer.Close() }()
		buffers[rank], offers[rank] = buffer, buffer.Offer()
	}
	for _, buffer := range buffers {
		if err := buffer.Attach(offers); err != nil {
			return nil, err
		}
	}
	for _, buffer := range buffers {
		failed, err := buffer.CheckLinks()
		if err != nil {
			return nil, err
		}
		if len(failed) > 0 { // a client with a network would build again
			return nil, fmt.Errorf("the ranks cannot share memory: %+v", failed)
		}
	}

	sums, errs := make([][]uint16, ranks), make([]error, ranks)
	var running sync.WaitGroup
	for rank, buffer := range buffers {
		running.Go(func() {
			group, forward := moe.Group{Buffer: buffer, Client: allocator{}}, l.share(rank, ranks)
			errs[rank] = forward.RunOn(&group) // sends the tokens to their experts' ranks, and sums what comes back
			sums[rank] = tensor.Elements[uint16](&forward.Out)
		})
	}
	running.Wait()
	return slices.Concat(sums...), errors.Join(errs...)
}

func main() {
	l := randomLayer()
	whole, wholeErr := runWhole(l)
	split, splitErr := runSplit(l)
	if err := errors.Join(wholeErr, splitErr); err != nil {
		log.Fatal(err)
	}
	var largest, difference float64
	for i := range whole {
		largest = max(largest, math.Abs(widen(whole[i])))
		difference = max(difference, math.Abs(widen(whole[i])-widen(split[i])))
	}
	fmt.Printf("%d tokens of %d channels, each through %d of %d experts\n", tokens, hidden, topK, experts)
	fmt.Printf("whole:      the first token starts %.2f %.2f %.2f\n", widen(whole[0]), widen(whole[1]), widen(whole[2]))
	fmt.Printf("on %d ranks: the first token starts %.2f %.2f %.2f\n", ranks, widen(split[0]), widen(split[1]), widen(split[2]))
	fmt.Printf("they differ by at most %.1f%% of the largest value; a step of BF16 is up to 0.8%%\n", 100*difference/largest)
}
