package ep

import (
	"errors"
	"fmt"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/tensor"
)

// byteCounter is the client of one rank whose peers make no calls. It gives the rank its own headers as theirs, counts what
// it sends to other hosts, and ends the call at its last transfer.
type byteCounter struct {
	*Buffer
	headers       []byte
	transfersLeft int
	bytesSent     int
}

var errCounted = errors.New("the transfers have been counted")

// reserve gives views memory that costs nothing until it is touched.
func reserve(views ...*tensor.View) {
	for _, v := range views {
		v.Data = unsafe.Pointer(unsafe.SliceData(make([]byte, v.SpanBytes())))
	}
}

func (n *byteCounter) Serve(request *Request) error {
	reserve(request.Tensors...)
	if request.OfHeaders {
		copy(n.headers[request.ReceiveAt:], n.headers[:request.ReceiveAt])
	}
	for rank, bytes := range request.Send {
		if !n.islands.IsLocalPeer(rank) {
			n.bytesSent += bytes
		}
	}
	if request.Need == NeedsTransfer {
		n.transfersLeft--
	}
	if n.transfersLeft == 0 {
		return errCounted
	}
	return nil
}

// combineBytesSent has DeepSeek-V3's shape, with a capacity of 128 tokens and 8 ranks to a host.
func combineBytesSent(t *testing.T, ranks int, shrinks bool) int {
	const tokens, channels, experts, choices = 128, 7168, 256, 8
	hosts := make([]string, ranks)
	for rank := range hosts {
		hosts[rank] = fmt.Sprint(rank / 8)
	}
	b := connectWith(t, Config{Bytes: 3 * max(ranks, 32) * tokens * 2 * channels, Timeout: time.Minute, Shrinks: shrinks}, hosts...)[0]
	described := func(name string, dtype tensor.DType, shape ...int) tensor.View {
		v := tensor.Describe(name, tensor.CPU, dtype, shape...)
		reserve(&v)
		return v
	}
	headers := described("headers", tensor.Uint8, 2, ranks*b.HeaderBytes())
	require.NoError(t, b.Join(&headers, 0))

	in := Rows{Values: described("x", tensor.BFloat16, tokens, channels), TopKIdx: described("topk_idx", tensor.Int64, tokens, choices)}
	d := &Call{Operation: Dispatch, Layout: PaddedByExpert, In: in, Handle: Handle{Sizes: Sizes{Capacity: tokens, Experts: experts}}}
	outputs, err := b.Plan(d, nil)
	require.NoError(t, err)
	reserve(outputs...)

	in.Values, in.TopKWeights = d.Out.Values, described("topk_weights", tensor.Float32, tokens, choices)
	c := &Call{Operation: Combine, Layout: PaddedByExpert, In: in, Handle: d.Handle}
	n := &byteCounter{Buffer: b, headers: tensor.Elements[byte](&headers), transfersLeft: 3} // headers, weights and rows
	require.ErrorIs(t, b.Run(c, n), errCounted)
	return n.bytesSent
}

func TestALowLatencyCombineSendsOneRowForEachTokenAndHost(t *testing.T) {
	const messageBytes = 128 * 2 * 7168
	for _, want := range []struct {
		ranks                   int
		shrinks                 bool
		messages, mostMegabytes int
	}{
		{16, false, 1, 2}, {32, false, 3, 6}, {64, false, 7, 14},
		{16, true, 8, 15}, {32, true, 24, 45}, {64, true, 56, 105},
	} {
		t.Run(fmt.Sprintf("%+v", want), func(t *testing.T) {
			sent := combineBytesSent(t, want.ranks, want.shrinks)
			t.Logf("%.2f MB", float64(sent)/1e6)
			assert.Greater(t, sent, want.messages*messageBytes)
			assert.LessOrEqual(t, sent, want.mostMegabytes*1e6)
		})
	}
}
