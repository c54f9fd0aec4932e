package ep

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/tensor"
)

// networked is a client whose network is a channel from each rank to each.
type networked struct {
	*Buffer
	wires            [][]chan []byte // [sender][receiver]
	headers, staging []byte
	rowBytesSent     int // to other hosts
}

func (n *networked) Serve(request *Request) error {
	switch {
	case request.Need == NeedsStaging:
		allocate(request.Tensors...)
		n.staging = tensor.Elements[byte](request.Tensors[0])
		return nil
	case request.Need != NeedsTransfer:
		return allocator{}.Serve(request)
	}
	memory := n.staging
	if request.OfHeaders {
		memory = n.headers
	}
	send, receive := memory[request.SendAt:], memory[request.ReceiveAt:]
	for rank, bytes := range request.Send {
		n.wires[n.Rank][rank] <- slices.Clone(send[:bytes])
		send = send[bytes:]
		if !request.OfHeaders && !n.islands.IsLocalPeer(rank) {
			n.rowBytesSent += bytes
		}
	}
	for rank, bytes := range request.Receive {
		select {
		case message := <-n.wires[rank][n.Rank]:
			if len(message) != bytes {
				return fmt.Errorf("rank %d sent %d bytes, but %d were expected", rank, len(message), bytes)
			}
			receive = receive[copy(receive, message):]
		case <-time.After(n.Timeout):
			return fmt.Errorf("rank %d sent nothing", rank)
		}
	}
	return nil
}

func join(t *testing.T, buffers []*Buffer) (clients []*networked) {
	t.Helper()
	wires := make([][]chan []byte, len(buffers))
	for rank, b := range buffers {
		for range buffers {
			wires[rank] = append(wires[rank], make(chan []byte, 2)) // a rank can be one transfer ahead
		}
		headers := tensor.Describe("headers", tensor.CPU, tensor.Uint8, 2, b.Ranks*b.HeaderBytes())
		allocate(&headers)
		require.NoError(t, b.Join(&headers, 0))
		clients = append(clients, &networked{Buffer: b, wires: wires, headers: tensor.Elements[byte](&headers)})
	}
	return clients
}

// Expert e multiplies a row by e + 1. All values are whole numbers below 256, which BF16 holds exactly.
const localExperts, topK, capacity = 2, 3, 6

func toBF16(value float32) uint16 { return uint16(math.Float32bits(value) >> 16) }

func multiplyRow(rows *tensor.View, row int, factor float32) {
	values := tensor.Elements[uint16](rows)[row*hidden:][:hidden]
	for i, bits := range values {
		values[i] = toBF16(factor * math.Float32frombits(uint32(bits)<<16))
	}
}

// drawTokens also returns the sums that must come back. Some top-k slots have no expert.
func drawTokens(draw *rand.Rand, tokens, experts int) (in Rows, sums []uint16) {
	x, ids, weights := []uint16{}, []int64{}, []float32{}
	for range tokens {
		factor := 0
		for _, choice := range draw.Perm(experts + 1)[:topK] {
			weight := 1 + draw.IntN(2)
			ids, weights, factor = append(ids, int64(choice-1)), append(weights, float32(weight)), factor+weight*choice
		}
		for range hidden {
			value := 1 + draw.IntN(5)
			x, sums = append(x, toBF16(float32(value))), append(sums, toBF16(float32(value*factor)))
		}
	}
	return Rows{
		Values:  tensor.Of("x", x, tensor.BFloat16, tokens, hidden),
		TopKIdx: tensor.Of("topk_idx", ids, tensor.Int64, tokens, topK), TopKWeights: tensor.Of("topk_weights", weights, tensor.Float32, tokens, topK),
	}, sums
}

func throughSlots(n *networked, in Rows) (*Call, error) {
	d := &Call{
		Operation: Dispatch, Layout: PaddedByExpert, In: Rows{Values: in.Values, TopKIdx: in.TopKIdx},
		Handle: Handle{Sizes: Sizes{Capacity: capacity, Experts: n.Ranks * localExperts}},
	}
	if err := n.Run(d, n); err != nil {
		return nil, err
	}
	for expert, count := range tensor.Elements[int32](&d.Counts) {
		for row := range int(count) {
			multiplyRow(&d.Out.Values, expert*d.Room+row, float32(n.Rank*localExperts+expert+1))
		}
	}
	in.Values = d.Out.Values
	c := &Call{Operation: Combine, Layout: PaddedByExpert, In: in, Handle: d.Handle}
	return c, n.Run(c, n)
}

func throughRings(n *networked, in Rows) (*Call, error) {
	to := Destinations{TopKIdx: in.TopKIdx, Experts: n.Ranks * localExperts}
	outputs, err := n.PlanDestinations(&to)
	if err != nil {
		return nil, err
	}
	allocate(outputs...)
	if err := n.CountDestinations(&to, 0); err != nil {
		return nil, err
	}
	d := &Call{Operation: Dispatch, Flow: Rings, In: in, InRank: to.InRank, ExpertCounts: to.ExpertCounts, WaitsForCounts: true}
	if err := n.Run(d, n); err != nil {
		return nil, err
	}
	ids, weights := tensor.Elements[int64](&d.Out.TopKIdx), tensor.Elements[float32](&d.Out.TopKWeights)
	for row := range d.Room {
		factor := float32(0)
		for slot := row * topK; slot < (row+1)*topK; slot++ {
			if ids[slot] >= 0 {
				factor += weights[slot] * float32(n.Rank*localExperts+int(ids[slot])+1)
			}
		}
		multiplyRow(&d.Out.Values, row, factor)
	}
	c := &Call{Operation: Combine, Flow: Rings, In: Rows{Values: d.Out.Values}, Handle: d.Handle}
	return c, n.Run(c, n)
}

func TestTokensGoToOtherHostsAndComeBackAsSums(t *testing.T) {
	t.Run("two equal hosts", func(t *testing.T) { checkRoundTrips(t, "a", "b", "a", "b") })
	t.Run("three unequal hosts", func(t *testing.T) { checkRoundTrips(t, "a", "b", "c", "a") })
}

func checkRoundTrips(t *testing.T, hosts ...string) {
	var running sync.WaitGroup
	for _, n := range join(t, connect(t, false, hosts...)) {
		running.Go(func() {
			draw := rand.New(rand.NewPCG(uint64(n.Rank), 13))
			for step, roundTrip := range slices.Repeat([]func(*networked, Rows) (*Call, error){throughSlots, throughRings}, 4) {
				tokens := (n.Rank + step/2) % 4 * capacity / 3 // each rank has none once, and once all that fit
				in, sums := drawTokens(draw, tokens, n.Ranks*localExperts)
				c, err := roundTrip(n, in)
				if err != nil {
					t.Errorf("rank %d failed in step %d: %v", n.Rank, step, err)
					return
				}
				assert.True(t, slices.Equal(sums, tensor.Elements[uint16](&c.Out.Values)), "rank %d has wrong sums in step %d", n.Rank, step)
			}
			assert.Positive(t, n.rowBytesSent)
		})
	}
	running.Wait()
}
