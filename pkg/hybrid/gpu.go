package hybrid

import (
	"maps"
	"unsafe"

	"moego/pkg/cuda"
	"moego/pkg/ep"
	"moego/pkg/fault"
	"moego/pkg/jit"
	"moego/pkg/tensor"
)

// The structs of kernels/hybrid. What a launch does not have is 0.
type (
	routingParams struct {
		routingMap   uint64 `cuda:"u8*"`
		probs        uint64 `cuda:"float*"`
		givenIDs     uint64 `cuda:"const u8*"`
		givenWeights uint64 `cuda:"const float*"`
		ids          uint64 `cuda:"i64*"` // that a Select makes, as it does the weights
		weights      uint64 `cuda:"float*"`
		badIDFault   uint64 `cuda:"u64*"`

		tokens                 int
		experts, topK, idBytes int32
	}

	matrix struct {
		values  uint64 `cuda:"uint4*"`
		scales  uint64 `cuda:"u32*"`
		weights uint64 `cuda:"u32*"`
	}

	permuteParams struct {
		byToken, byExpert matrix

		routes     uint64 `cuda:"const int*"`
		counts     uint64 `cuda:"const int*"`
		ends       uint64 `cuda:"const int*"`
		keptCounts uint64 `cuda:"i64*"`
		overflow   uint64 `cuda:"int*"`

		tokens, rows, topK, localExperts int32
		vectors, scaleWords              int32 // of a row
	}
)

const lanes, blockWarps = 32, 8

var (
	programs = []jit.Program{
		{
			File: "hybrid/routing.cu", Portable: true, Structs: jit.Structs{"Params": routingParams{}},
			Constants: map[string]any{"TOO_MANY_EXPERTS": TooManyExperts, "COUNT_BITS": CountBits},
		},
		{
			File: "hybrid/permute.cu", Portable: true, Structs: jit.Structs{"Params": permuteParams{}},
			Constants: map[string]any{"ROUTE_COLUMNS": ep.RouteColumns},
		},
	}
	loadedKernels jit.Memo[int, jit.Kernels]
)

// gpu is a device with this package's kernels.
type gpu struct {
	*cuda.Device
	kernels jit.Kernels
	faults  *fault.Record
}

func open(on tensor.Device) (g gpu, err error) {
	if g.Device, err = cuda.Get(int(on)); err != nil {
		return g, err
	}
	if g.faults, err = fault.RecordOf(g.Device); err != nil {
		return g, err
	}
	g.kernels, err = loadedKernels.Get(g.Ordinal, func() (jit.Kernels, error) {
		all := jit.Kernels{}
		for _, program := range programs {
			kernels, err := program.LoadAll(g.Device, 0)
			if err != nil {
				return nil, err
			}
			maps.Copy(all, kernels)
		}
		return all, nil
	})
	return g, err
}

// Prepare loads the kernels. Loading waits for the GPU, so it must not be left until a peer there waits for this rank.
func Prepare(device tensor.Device) (err error) {
	if device != tensor.CPU {
		_, err = open(device)
	}
	return err
}

// Fault reports, once, what an earlier kernel on the device has found wrong.
func Fault(device tensor.Device) error {
	if device == tensor.CPU {
		return nil
	}
	g, err := open(device)
	if err != nil {
		return err
	}
	return g.faults.Take()
}

func launch(device tensor.Device, kernel string, warps int, stream cuda.Stream, params unsafe.Pointer) error {
	g, err := open(device)
	if err != nil || warps == 0 {
		return err
	}
	shape := cuda.Launch{Blocks: tensor.CeilDiv(warps, blockWarps), Threads: blockWarps * lanes, Stream: stream}
	return g.Do(func() error { return g.kernels[kernel].Launch(shape, params) })
}

func (r *Routing) params() routingParams {
	return routingParams{
		routingMap: r.Map.Address(), probs: r.Probs.Address(), givenIDs: r.IDs.Address(), givenWeights: r.Weights.Address(),
		tokens: r.Tokens, experts: int32(r.Experts), topK: int32(r.IDs.Size(-1)), idBytes: int32(r.IDs.DType.Bytes()),
	}
}

func (s *Select) runOnGPU(stream cuda.Stream) error {
	p, kernel := s.params(), "select_from_ids"
	p.ids, p.weights, p.topK = s.outIDs.Address(), s.outWeights.Address(), int32(s.outIDs.Size(-1))
	if s.Map.Present() {
		kernel = "select_from_map"
	}
	return launch(s.Device, kernel, s.Tokens, stream, unsafe.Pointer(&p))
}

func (s *Scatter) runOnGPU(stream cuda.Stream) (err error) {
	p := s.params()
	if s.MakesMap {
		if err = Fault(s.Device); err != nil {
			return err
		}
		if p.badIDFault, err = badID.AddressOn(int(s.Device)); err != nil {
			return err
		}
	}
	return launch(s.Device, "scatter", s.Tokens, stream, unsafe.Pointer(&p))
}

func matrixOf(rows *ep.Rows) matrix {
	return matrix{rows.Values.Address(), rows.Scales.Address(), rows.TopKWeights.Address()}
}

func (p *Permutation) params() permuteParams {
	params := permuteParams{
		byToken: matrixOf(&p.ByToken), byExpert: matrixOf(&p.ByExpert), routes: p.Routes.Address(),
		tokens: int32(p.tokens()), rows: int32(p.rows()), topK: int32(p.topK()), vectors: int32(p.rowBytes() / tensor.VectorBytes),
	}
	if p.ByToken.Scales.Present() {
		params.scaleWords = int32(p.ByToken.Scales.Size(-1))
	}
	return params
}

func (p *Permute) runOnGPU(stream cuda.Stream) error {
	params := p.params()
	params.counts, params.ends, params.localExperts = p.Counts.Address(), p.Ends.Address(), int32(p.Counts.Size(-1))
	params.keptCounts, params.overflow = p.keptCounts.Address(), p.overflow.Address()
	return launch(p.device(), "permute", 1+p.tokens()+p.Rows, stream, unsafe.Pointer(&params))
}

func (u *Unpermute) runOnGPU(stream cuda.Stream) error {
	params := u.params()
	return launch(u.device(), "unpermute", u.tokens(), stream, unsafe.Pointer(&params))
}
