"""The ways in which one GPU runs a layer: slot by slot for few tokens, and with gathered or packed rows for more."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import deep_gemm
import moego
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.reference import same_bits

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)

TOLERANCE = {False: 0.01, True: 0.06}  # by whether the experts are FP8

# Experts, hidden size, intermediate size and top-k. Between them they have a partial block along K, scales that can and
# cannot be read four at a time, odd numbers of tiles, and each number of slots side by side.
SHAPES = [(6, 1024, 384, 2), (5, 400, 128, 3), (3, 512, 896, 1), (600, 256, 256, 10), (4096, 64, 128, 32)]
AFTER_PACKING = ["gemm_hopper", "gemm_hopper", "sum_rows"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def kernels_of(call):
    call()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name.removeprefix("moego_") for event in profiler.events() if event.name.startswith("moego_")]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_token_has_the_same_bits_in_every_batch(shape, fp8):
    experts, hidden, intermediate, topk = shape
    weights = random_experts(experts, hidden, intermediate, "cuda")
    layer, inputs = (
        moego.MoELayer(*weights, quantize=fp8, clamp=1.7),
        random_tokens(4500, hidden, experts, topk, "cuda"),
    )
    whole = layer(*inputs)
    assert_near(whole[-40:], plain_layer(*(tensor[-40:] for tensor in inputs), *weights, 1.7), TOLERANCE[fp8])
    for tokens in (1, 2, 4, 40, 200, 300):
        pieces = [layer(*piece) for piece in zip(*(t[-30 * tokens :].split(tokens) for t in inputs), strict=True)]
        assert same_bits(torch.cat(pieces), whole[-30 * tokens :])


@pytest.mark.parametrize("intermediate", [384, 896])
@pytest.mark.parametrize("sms", [1, 2, 7, 40])
def test_any_number_of_sms_claims_every_tile(sms, intermediate):
    layer = moego.MoELayer(*random_experts(40, 512, intermediate, "cuda"), quantize=True)
    x, topk_idx, topk_weights = random_tokens(3000, 512, 40, 4, "cuda")
    topk_idx = topk_idx.square() // 40  # uneven groups, some of them empty
    want = layer(x, topk_idx, topk_weights)
    layer(-x, topk_idx, topk_weights)  # so that a tile that is left out does not keep the right values
    deep_gemm.set_num_sms(sms)
    assert same_bits(layer(x, topk_idx, topk_weights), want)


@pytest.mark.parametrize("tokens", [1, 500])
def test_each_call_of_a_graph_reads_what_the_one_before_wrote(tokens):
    layer = moego.MoELayer(*random_experts(16, 512, 256, "cuda"), quantize=True)
    x, topk_idx, topk_weights = random_tokens(tokens, 512, 16, 4, "cuda")

    def chain(wait):
        rows = x
        for step in range(4):
            rows = layer(rows, (topk_idx + step) % 16, 2 + topk_weights)
            rows = layer(rows, topk_idx, topk_weights)
            wait()
        return rows

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = chain(lambda: None)
    for _ in range(3):
        for tensor, new in zip((x, topk_idx, topk_weights), random_tokens(tokens, 512, 16, 4, "cuda"), strict=True):
            tensor.copy_(new)
        graph.replay()
        deep_gemm.set_pdl(False)
        assert same_bits(output, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("tokens", [2, 700])
@pytest.mark.parametrize(("dtype", "bad"), [(torch.int32, -2), (torch.int64, 1 << 32), (torch.int64, (1 << 32) - 1)])
def test_a_bad_id_spoils_only_its_token_and_is_reported(tokens, dtype, bad):
    layer = moego.MoELayer(*random_experts(8, 128, 128, "cuda"), quantize=True)
    x, topk_idx, topk_weights = random_tokens(tokens, 128, 8, 4, "cuda")
    want, spoiled = layer(x, topk_idx, topk_weights), topk_idx.to(dtype, copy=True)
    spoiled[-1, 2] = bad
    torch.cuda._sleep(100_000_000)  # so that the call has ended on the host before its fault is recorded
    output = layer(x, spoiled, topk_weights)
    assert output[-1].isnan().all()
    assert same_bits(output[:-1], want[:-1])
    with pytest.raises(RuntimeError, match=rf"topk_idx\[{tokens - 1}\] holds {min(bad, 2**31 - 1)}, but"):
        layer(x, topk_idx, topk_weights)


@pytest.mark.parametrize("tokens", [1, 300])
def test_weights_and_scales_may_have_other_strides(tokens):
    layer = moego.MoELayer(*random_experts(4, 256, 256, "cuda"), quantize=True)
    inputs = random_tokens(tokens, 256, 4, 2, "cuda")

    def with_wider_rows(values):
        return torch.cat([values, values], -1)[..., : values.shape[-1]]

    def transposed(values):
        return values.mT.contiguous().mT

    for restride in (with_wider_rows, transposed):
        pairs = (layer.gate_up, layer.gate_up_scales), (layer.down, layer.down_scales)
        other = moego.MoELayer(*(tuple(map(restride, pair)) for pair in pairs))
        assert same_bits(other(*inputs), layer(*inputs))


@on_hopper
@pytest.mark.parametrize(
    ("shape", "tokens", "kernels"),
    [
        (SHAPES[0], 1, ["gate_up", "down"]),
        (SHAPES[0], 300, ["pack_rows", *AFTER_PACKING]),
        (SHAPES[0], 4500, ["count_slots", "pack_rows", *AFTER_PACKING]),
        (SHAPES[2], 200, ["pack_rows", *AFTER_PACKING]),
        (SHAPES[2], 4500, ["count_slots", "pack_rows", "pack_rows", *AFTER_PACKING]),  # rows wait for their numbers
    ],
)
def test_the_sizes_of_these_tests_reach_each_way(shape, tokens, kernels):
    experts, hidden, intermediate, topk = shape
    layer = moego.MoELayer(*random_experts(experts, hidden, intermediate, "cuda"), quantize=True)
    inputs = random_tokens(tokens, hidden, experts, topk, "cuda")
    assert kernels_of(lambda: layer(*inputs)) == kernels
