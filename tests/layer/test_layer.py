import threading
import weakref

import pytest
import torch
import torch.distributed as dist

import deep_gemm
import moego
from moego._runtime.constants import DECODE_TOKENS
from moego._runtime.core import core
from moego._runtime.exchange import calls, internode
from moego._runtime.outputs import allocate
from support.elastic import touchy
from support.layers import assert_near, gradients, load_kernels, plain_layer, random_experts, random_tokens, world_of
from support.ranks import Shape, World
from support.reference import same_bits

TOLERANCE = {False: 0.01, True: 0.06}  # by whether the experts are FP8


def unfused(layer, x, topk_idx, topk_weights):
    """Low-latency dispatch, two masked GEMMs around `swiglu`, and combine."""
    (experts, hidden, intermediate), tokens, fp8 = layer.down.shape, max(1, len(x)), layer.down_scales is not None
    [buffer] = World(Shape(1, tokens, hidden, experts), x.device.type).buffers
    rows, counts, handle, *_ = buffer.low_latency_dispatch(x, topk_idx, tokens, experts, use_fp8=fp8)

    def gemm(a, b, scales, width):
        d = x.new_zeros(experts, tokens, width)
        if fp8:
            deep_gemm.m_grouped_fp8_gemm_nt_masked(a, (b, scales), d, counts, tokens)
        else:
            deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, tokens)
        return d

    gate_up = gemm(rows, layer.gate_up, layer.gate_up_scales, 2 * intermediate)
    results = gemm(moego.swiglu(gate_up, clamp=layer.clamp, use_fp8=fp8), layer.down, layer.down_scales, hidden)
    return buffer.low_latency_combine(results, topk_idx, topk_weights, handle)[0]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "experts", "topk", "clamp"),
    [
        *[(0, 16, 2, 1, None), (1, 2880, 3, 8, None), (300, 272, 5, 3, 1.0), (40, 128, 70, 32, None)],
        *[(32, 128, 5, 8, None), (257, 128, 5, 1, None)],
    ],
)
def test_it_has_the_bits_of_the_unfused_calls_and_is_near_pytorch(device, fp8, tokens, hidden, experts, topk, clamp):
    weights, inputs = random_experts(experts, hidden, 256, device), random_tokens(tokens, hidden, experts, topk, device)
    layer = moego.MoELayer(*weights, quantize=fp8, clamp=clamp)
    with torch.no_grad():
        output = layer(*inputs)
    assert same_bits(output, unfused(layer, *inputs))
    assert_near(output, plain_layer(*inputs, *weights, clamp), TOLERANCE[fp8])


def test_a_checkpoint_s_tensors_batches_and_other_types(device):
    layer = moego.MoELayer(*random_experts(4, 256, 128, device), quantize=True)
    loaded = moego.MoELayer((layer.gate_up, layer.gate_up_scales), (layer.down, layer.down_scales))
    loaded.load_state_dict(layer.state_dict())
    x, topk_idx, topk_weights = random_tokens(6, 256, 4, 2, device)
    output = loaded(x.view(2, 3, 256), topk_idx.int().view(2, 3, 2), topk_weights.bfloat16().view(2, 3, 2))
    assert same_bits(output, layer(x, topk_idx, topk_weights.bfloat16().float()).view(2, 3, 256))


@pytest.mark.parametrize("fp8", [False, True])
def test_it_can_be_built_on_the_meta_device(device, fp8):
    weights, inputs = random_experts(2, 128, 128, device), random_tokens(5, 128, 2, 2, device)
    layer, late = (moego.MoELayer(*(w.to(place) for w in weights), quantize=fp8) for place in (device, "meta"))
    late.to_empty(device=device).load_state_dict(layer.state_dict())
    assert same_bits(late(*inputs), layer(*inputs))


def plain_gradients(inputs, weights, target, clamp=None):
    weights = [matrix.detach().float().requires_grad_() for matrix in weights]
    return gradients(lambda *at: plain_layer(*at, *weights, clamp), *inputs, weights, target)


@pytest.mark.parametrize(("tokens", "clamp"), [(0, None), (200, None), (30, 3.0)])
def test_gradients_are_autograd_s(device, tokens, clamp):
    layer, inputs = (
        moego.MoELayer(*random_experts(5, 264, 136, device), clamp=clamp),
        random_tokens(tokens, 264, 4, 3, device),
    )
    weights, target = [layer.gate_up, layer.down], torch.randn_like(inputs[0])
    ours = gradients(layer, *inputs, weights, target)
    for got, want in zip(ours, plain_gradients(inputs, weights, target, clamp), strict=True):
        assert_near(got, want, 0.1 if clamp else 0.02)  # rounding moves some values across a clamp
    assert not ours[-1][4].any()
    assert same_bits(gradients(layer.requires_grad_(False), *inputs, [], target)[1], ours[1])


@pytest.mark.parametrize("fp8", [False, True])
def test_it_compiles_as_one_graph(device, fp8):
    layer = moego.MoELayer(*random_experts(4, 128, 128, device), quantize=fp8)
    compiled = torch.compile(lambda x, *routing: layer(x * 2, *routing), fullgraph=True, backend="aot_eager")
    for tokens in (5, 9):
        x, *routing = inputs = random_tokens(tokens, 128, 4, 2, device)
        assert same_bits(compiled(*inputs), layer(x * 2, *routing))
    trained = [] if fp8 else [layer.down]
    got, want = (gradients(call, *inputs, trained, x) for call in (compiled, lambda x, *at: layer(x * 2, *at)))
    assert all(map(same_bits, got, want))


def test_inductor_gets_the_strides_that_it_was_promised():
    """It asserts them. With nothing around the layer it has no C++ to compile, which would take half a minute."""
    layer = moego.MoELayer(*(weights.mT.contiguous().mT for weights in random_experts(4, 128, 128, "cpu")))
    inputs = [tensor.view(2, 3, -1).transpose(0, 1) for tensor in random_tokens(6, 128, 4, 2, "cpu")]
    calls, target = (torch.compile(layer, fullgraph=True), layer), torch.randn(3, 2, 128)
    got, want = (gradients(call, *inputs, [layer.gate_up, layer.down], target) for call in calls)
    assert all(map(same_bits, got, want))


def test_its_output_can_be_changed_in_place_and_take_a_gradient_at_any_address(device):
    layer, inputs = moego.MoELayer(*random_experts(2, 64, 64, device)), random_tokens(5, 64, 2, 2, device)
    target = torch.randn(1 + 5 * 64, device=device).bfloat16()[1:].view(5, 64)
    got = gradients(lambda *at: layer(*at).add_(1), *inputs, [layer.down], target)
    want = gradients(lambda *at: layer(*at) + 1, *inputs, [layer.down], target.clone())
    assert all(map(same_bits, got, want))


@pytest.mark.gpu
@pytest.mark.parametrize("path", [None, "decode", "prefill", "no choice"])
def test_it_replays_from_a_graph(path):
    group = path and world_of(Shape(1, hidden=512), "cuda", path != "no choice").buffers[0]
    layer = moego.MoELayer(
        *random_experts(8, 512, 256, "cuda"), quantize=True, group=group, decode_graphs=path == "decode"
    )
    inputs, graph = random_tokens(16, 512, 8, 4, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    for _ in range(2):
        for tensor, fresh in zip(inputs, random_tokens(16, 512, 8, 4, "cuda"), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert same_bits(output, layer(*inputs))


def four_ranks(device, fp8=False, hosts=None, decodes=True, **options):
    world, weights = world_of(Shape(4, hosts=hosts), device, decodes), random_experts(8, 256, 128, device)
    layers = [
        moego.MoELayer(*(w[2 * r :][:2] for w in weights), quantize=fp8, group=b, **options)
        for r, b in enumerate(world.buffers)
    ]
    return world, weights, layers, [random_tokens(tokens, 256, 8, 5, device) for tokens in (1, 0, 700, 30)]


@pytest.mark.parametrize("hosts", [None, "aaab"])
@pytest.mark.parametrize("fp8", [False, True])
def test_ranks_pick_one_path_and_both_give_the_same_bits(device, fp8, hosts, monkeypatch):
    world, _, layers, inputs = four_ranks(device, fp8, hosts)
    for _, _, topk_weights in inputs:  # so that the order of a sum shows
        topk_weights.copy_(touchy(*topk_weights.shape))
    for layer in layers:
        layer.load_state_dict(layers[0].state_dict())
    load_kernels(layers[0], inputs[2], False)
    allocated, describe = [], core.FastRequestedTensors

    def note_names(buffer_id):
        described = describe(buffer_id)
        allocated.extend(name for name, *_ in described)
        return described

    monkeypatch.setattr(core, "FastRequestedTensors", note_names)
    whole = world.together(lambda rank, _: layers[rank](*inputs[rank]))
    for most, expected_calls in (DECODE_TOKENS, 4), (DECODE_TOKENS + 1, 8), (30, 8), (0, 8):
        outputs = world.together(lambda r, _, most=most: layers[r](*(tensor[:most] for tensor in inputs[r])))
        assert all(same_bits(output, want[:most]) for output, want in zip(outputs, whole, strict=True))
        assert allocated.count("in_rank") == expected_calls  # which only a dispatch through the rings has


def test_across_hosts_a_pass_frees_its_staging_before_it_takes_more_memory(monkeypatch):
    world, _, layers, inputs = four_ranks("cpu", hosts="aabb")
    staging, overlaps = [], []

    def stage(described, device):
        tensors = allocate(described, device)
        staging.append((threading.get_ident(), weakref.ref(next(iter(tensors.values())))))
        return tensors

    def note_staging(*arguments):
        overlaps.extend(tensor() is not None for thread, tensor in staging if thread == threading.get_ident())
        return allocate(*arguments)

    monkeypatch.setattr(internode, "allocate", stage)
    monkeypatch.setattr(calls, "allocate", note_staging)
    world.together(lambda rank, _: layers[rank](*inputs[rank]))
    assert set(overlaps) == {False}


@pytest.mark.parametrize("decode_graphs", [False, True])
def test_captured_ranks_and_eager_ones_mix_and_recover_from_too_many_tokens(device, decode_graphs):
    """Rank 3 has room for 4 * 30 tokens. The CPU has no graphs, so there it only acts as if it were captured."""
    world, _, layers, inputs = four_ranks(device, True, graph_tokens=30, decode_graphs=decode_graphs)
    load_kernels(layers[0], inputs[2], False)
    inputs[2][1][:] = torch.tensor([6, -1, -1, -1, -1], device=device)
    inputs[2][1][150:] = 0  # so rank 3 gets at most 150 tokens from rank 2, with one slot each
    want, outputs = world.together(lambda rank, _: layers[rank](*inputs[rank])), [None] * 4
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs[3] = layers[3](*inputs[3])
    else:
        layers[3]._group.buffer.runtime.is_capturing = lambda: True

    def call(rank, tokens):
        if rank == 3 and device == "cuda":
            return graph.replay()
        outputs[rank] = layers[rank](*(tensor[tokens if rank == 2 else slice(None)] for tensor in inputs[rank]))

    for tokens, works in (
        (slice(30), True),
        (slice(200), decode_graphs),
        (slice(100, 400), not decode_graphs),
        (slice(9), True),
    ):
        errors = world.errors(lambda rank, _, tokens=tokens: call(rank, tokens))
        world.errors(lambda rank, buffer: None)
        assert (errors == [None] * 4) == works
        if works:
            assert all(map(same_bits, outputs, [*want[:2], want[2][tokens], want[3]]))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("most", [30, 700])
def test_four_ranks_give_each_one_s_rounded_share(device, fp8, most):
    world, weights, layers, inputs = four_ranks(device, fp8)
    load_kernels(layers[0], inputs[2], False)
    inputs = [[tensor[:most] for tensor in given] for given in inputs]
    outputs = world.together(lambda rank, _: layers[rank](*inputs[rank]))
    for output, (x, topk_idx, topk_weights) in zip(outputs, inputs, strict=True):
        own = [torch.where(topk_idx.div(2, rounding_mode="floor") == rank, topk_idx % 2, -1) for rank in range(4)]
        shares = [unfused(layer, x, ids, topk_weights).float() for layer, ids in zip(layers, own, strict=True)]
        assert torch.equal(output, sum(shares).bfloat16())
        assert_near(output, plain_layer(x, topk_idx, topk_weights, *weights), TOLERANCE[fp8])


def test_four_ranks_have_autograd_s_gradients(device):
    world, weights, layers, inputs = four_ranks(device)
    targets = [torch.randn_like(x) for x, *_ in inputs]
    load_kernels(layers[0], inputs[2], True)
    ours = world.together(
        lambda r, _: gradients(layers[r], *inputs[r], [layers[r].gate_up, layers[r].down], targets[r])
    )
    whole = [torch.cat(parts) for parts in zip(*inputs, strict=True)]
    for parts, want in zip(zip(*ours, strict=True), plain_gradients(whole, weights, torch.cat(targets)), strict=True):
        assert_near(torch.cat(parts), want, 0.02)


@pytest.mark.parametrize("decodes", [False, True])
def test_a_mistake_on_one_rank_reaches_the_others(decodes):
    world, _, layers, inputs = four_ranks("cpu", decodes=decodes)
    errors = world.errors(
        lambda rank, _: layers[rank](inputs[rank][0].to(torch.half if rank == 3 else torch.bfloat16), *inputs[rank][1:])
    )
    assert all("rank 3 rejected its own arguments" in error for error in errors[:3])
    assert "x has dtype float16, but must have dtype bfloat16" in errors[3]
    assert world.errors(lambda rank, _: layers[rank](*inputs[rank])) == [None] * 4


def test_a_rank_that_is_still_on_meta_tells_the_others_in_training_too():
    world, _, layers, inputs = four_ranks("cpu", decodes=True)
    layers[3].to("meta").requires_grad_()
    inputs[3] = [tensor.to("meta") for tensor in inputs[3]]
    errors = world.errors(lambda rank, _: layers[rank](*inputs[rank]))
    assert all("rank 3 rejected its own arguments" in error for error in errors[:3])
    assert "meta" in errors[3]


def test_layers_on_one_process_group_share_a_buffer(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        weights, inputs = random_experts(2, 64, 64, device), random_tokens(5, 64, 2, 2, device)
        first, second = (moego.MoELayer(*weights, group=dist.group.WORLD) for _ in range(2))
        assert (first._group.buffer is second._group.buffer, first._group.decodes) == (True, True)
        assert same_bits(second(*inputs), moego.MoELayer(*weights)(*inputs))
    finally:
        dist.destroy_process_group()


def test_mistakes_are_named(device):
    gate_up, down = random_experts(2, 64, 72, device)
    layer, (x, topk_idx, topk_weights) = moego.MoELayer(gate_up, down), random_tokens(4, 64, 2, 2, device)

    def with_expert_2():
        output = layer(x, torch.full_like(topk_idx, 2), topk_weights)
        assert output.isnan().all()
        layer(x, topk_idx, topk_weights)

    for call, message in [
        (
            lambda: moego.MoELayer(gate_up.half(), down),
            r"gate_up is torch.float16 \[2, 144, 64\], but must be torch.bfloat16 or torch.float32",
        ),
        (lambda: moego.MoELayer(gate_up[:1], down), r"to go with down must be torch.bfloat16 \[2, 144, 64\]"),
        (lambda: moego.MoELayer(gate_up, down, quantize=True), "in FP8 they must be multiples of 16 and 128"),
        (lambda: moego.MoELayer(gate_up, down, clamp=-1), "clamp is -1"),
        (lambda: moego.MoELayer(gate_up, down, group=0), "group has type int"),
        (lambda: layer(x, topk_idx[:3], topk_weights), r"topk_idx has shape \[3, 2\], but must be \[4, \*\]"),
        (lambda: layer(x, topk_idx, topk_weights[:, :1]), "is 1, but must be 2 like that of topk_idx"),
        (lambda: moego.MoELayer(gate_up.clone(), down).half()(x, topk_idx, topk_weights), "down has dtype float16"),
        (lambda: layer(x, None, topk_weights), "topk_idx has type NoneType"),
        (lambda: layer(x, topk_idx.repeat(1, 17), topk_weights.repeat(1, 17)), "is 34, but must be from 1 to 32"),
        (with_expert_2, r"topk_idx\[\d\] holds 2, but each entry must be -1 or one of the layer's experts"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
    assert_near(layer(x, topk_idx, topk_weights), plain_layer(x, topk_idx, topk_weights, gate_up, down), 0.01)
