// The whole layer for a few tokens on Hopper, in two kernels that do little but stream the weights. Each top-k slot is
// a matrix times a vector of its own, so nothing is counted or packed, and blocks can be small enough to fill every SM.
// The second kernel loads its weights while the first still runs.
//
// The steps and their order are those of the GEMMs and of sum_rows, and so are the bits.
#include "common/interleaving.cuh"
#include "common/swiglu.cuh"
#include "moe/channels.cuh"
#include "moe/choices.cuh"
#include "moe/form_functions.cuh"
#include "moe/vector_product.cuh"

STRUCT(Params);  // fewTokensParams in pkg/moe/few_tokens.go

extern __shared__ Shared shared[];

#define ENTRY extern "C" __global__ __launch_bounds__(kProductThreads) void

inline Strip gate_up_strip(const Params& p, int column, bool is_up) {
  const Strip plain = Strip::at(column + is_up * p.down.k);
  const InterleavedRow first = {column, is_up};
  if (!p.interleaves_rows) return plain;
  return {first.in_bundle(), first.bundle(0, 0), p.interleaves_scale_blocks ? first.scale_block() : plain.scale_block};
}

#if OWN_ACTIVATION
// As the kernel below, for any other Form. A block has 64 adjacent rows, unless all the gates come before the ups.
ENTRY moego_gate_up(const __grid_constant__ Params p) {
  const ActivationForm& form = p.activation;
  const int columns = form.is_gated ? kProductRows / 2 : kProductRows, intermediate = p.down.k;
  const int slots = p.choices.tokens * p.choices.topk, slot = blockIdx.x % slots;
  const int first_column = blockIdx.x / slots * columns;
  auto row_in_weights = [&](int row) {
    if (form.alternates) return 2 * first_column + row;
    return row < columns ? first_column + row : intermediate + first_column + row - columns;
  };
  VectorProduct product(p.gate_up, *shared, Strip::at(row_in_weights(warp_index() * kStripRows)), 1, 1, p.stalled);
  wait_for_previous_kernel();
  const int id = p.choices.read(slot);
  if (!p.choices.is_expert(id)) return;

  product.start(id);
  const int own = threadIdx.x, gate_row = form.alternates ? 2 * own : own;
  const int up_row = !form.is_gated ? gate_row : form.alternates ? gate_row + 1 : gate_row + columns;
  const bool stores = own < columns && first_column + own < intermediate;
  const float gate_bias = stores ? p.gate_up_bias.load_one(id, row_in_weights(gate_row)) : 0;
  const float up_bias = stores ? p.gate_up_bias.load_one(id, row_in_weights(up_row)) : 0;
  product.take_vectors<FP8_TOKENS>(p.tokens, slot / p.choices.topk, 1);
  product.multiply();
  if (stores) {
    const float gate = low_bf16(shared->results[gate_row]) + gate_bias,
                up = low_bf16(shared->results[up_row]) + up_bias;
    p.activations.wide<u16>(slot, first_column + own) = pack_bf16(activation_of(gate, up, form), 0);
  }
}
#else
// A block has one slot, and 32 gates and their ups. Slots come first in the grid, so that those of one expert find its
// weights in L2.
ENTRY moego_gate_up(const __grid_constant__ Params p) {
  constexpr int kColumns = kProductRows / 2;
  const int slots = p.choices.tokens * p.choices.topk, slot = blockIdx.x % slots,
            column = blockIdx.x / slots * kColumns;
  const int warp = warp_index(), intermediate = p.down.k;
  VectorProduct product(p.gate_up, *shared, gate_up_strip(p, column + warp % 2 * kStripRows, warp / 2), 1, 1,
                        p.stalled);
  wait_for_previous_kernel();
  const int id = p.choices.read(slot);
  if (!p.choices.is_expert(id)) return;

  product.start(id);
  product.take_vectors<FP8_TOKENS>(p.tokens, slot / p.choices.topk, 1);
  product.multiply();
  const int pair = 2 * threadIdx.x;
  if (pair < kColumns && column + pair < intermediate) {
    const u32* results = reinterpret_cast<const u32*>(shared->results);
    p.activations.wide<u32>(slot, column + pair) = swiglu(results[pair / 2], results[(kColumns + pair) / 2], p.swiglu);
  }
}
#endif

// The biases of a block's results, which are loaded before those are ready. The results are rounded again with them.
class DownBiases {
 public:
  // Lane i gives the expert of slot i.
  DownBiases(const Params& p, int id, int first_channel, int channels) {
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const int index = i * kProductThreads + threadIdx.x, channel = first_channel + index % channels;
      const int expert = __shfl_sync(kAllLanes, id, index / channels);
      const bool exists = index / channels < p.choices.topk && p.choices.is_expert(expert) && channel < p.gate_up.k;
      biases[i] = exists ? p.down_bias.load_one(expert, channel) : 0;
    }
  }

  void add() const {
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      u16& result = shared->results[i * kProductThreads + threadIdx.x];
      result = pack_bf16(low_bf16(result) + biases[i], 0);
    }
    __syncthreads();
  }

 private:
  static constexpr int kEach = sizeof(Shared::results) / sizeof(u16) / kProductThreads;
  float biases[kEach];
};

// A block has some channels of one token, and all its slots. It reads their experts before it waits, which it may
// because gate_up has waited before it let this kernel start.
ENTRY moego_down(const __grid_constant__ Params p) {
  const int topk = p.choices.topk, hidden = p.gate_up.k, channels = kProductRows / p.side_by_side;
  const int token = blockIdx.x % p.choices.tokens, first_channel = blockIdx.x / p.choices.tokens * channels;
  const int slot = token * topk + lane_index(), id = lane_index() < topk ? p.choices.read(slot) : kNoExpert;
  const int row = first_channel + warp_index() / p.side_by_side * kStripRows;
  VectorProduct product(p.down, *shared, Strip::at(row), p.side_by_side, ceil_div(topk, p.side_by_side), p.stalled);
  product.start(p.choices.is_expert(id) && row < hidden ? id : kNoExpert);
  const float weight = lane_index() < topk && p.weights ? p.weights[slot] : 1;
  const bool is_bad = !p.choices.is_expert(id) && id != kNoExpert;
  if (is_bad && first_channel == 0) p.choices.report_bad(slot, id);
#if DOWN_BIAS
  const DownBiases biases(p, id, first_channel, channels);
#endif

  take_turn();
  const int channel = first_channel + threadIdx.x % channels;
  const bool stores = threadIdx.x < channels && channel < hidden;
  const u32 addend = stores && p.addend.values ? p.addend.wide<u16>(token, channel) : 0;
  product.take_vectors<false>(p.activations, token * topk, topk);
  product.multiply();
#if DOWN_BIAS
  biases.add();
#endif

  float sum = __any_sync(kAllLanes, is_bad) ? __uint_as_float(0x7FC00000) : 0;
  const u32 with_expert = __ballot_sync(kAllLanes, p.choices.is_expert(id));
#pragma unroll 4
  for (int i = 0; i < topk; i++) {
    const float factor = __shfl_sync(kAllLanes, weight, i);
    const float result = low_bf16(shared->results[i * channels + threadIdx.x % channels]);
    if (with_expert >> i & 1) sum = fmaf(factor, result, sum);
  }
  if (p.addend.values) sum += low_bf16(addend);
  if (stores) p.sums.wide<u16>(token, channel) = pack_bf16(sum, 0);
}
