"""Mega MoE's results, against plain PyTorch and against the public calls that it stands for."""

import pytest
import torch

import deep_gemm
from moego._runtime.core import core
from moego._runtime.settings import layer_options
from support import elastic
from support.layers import assert_near
from support.mega import FORMS, WIDTH, World, cast, fp4_pair, moved, random_weight
from support.ranks import Batch, Shape
from support.reference import same_bits

# The shapes differ in no size that a kernel is compiled for.
SHAPES = {1: Shape(1, 70, WIDTH, 2, 3), 3: Shape(3, 40, WIDTH, 6, 3), 4: Shape(4, 40, WIDTH, 8, 3)}
COUNTS = {1: [70], 3: [40, 7, 0], 4: [1, 0, 40, 9]}
WITH_AND_WITHOUT_SHARED = [(name, shared) for name, form in FORMS.items() for shared in {None: 0, form.shared: 0}]

every_form = pytest.mark.parametrize(("form", "shared"), WITH_AND_WITHOUT_SHARED)


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", "20")


@every_form
@pytest.mark.parametrize("ranks", SHAPES)
def test_it_is_near_pytorch_and_counts_the_experts_tokens(device, form, shared, ranks):
    world = World(SHAPES[ranks], form, device, shared)
    world.fill(COUNTS[ranks])
    world.run()
    world.check()
    counters = [torch.full((world.local,), 7, dtype=torch.int32, device=device) for _ in range(ranks)]
    world.fill(COUNTS[ranks])
    world.run(counters, activation_clamp=1.0)
    world.check(activation_clamp=1.0)
    assert torch.stack(counters).tolist() == (7 + world.arrivals).tolist()


@pytest.mark.parametrize("form", ["block", "mxfp4"])
def test_a_few_tokens_on_one_rank(device, form):
    """The layer has kernels of its own for these."""
    world = World(SHAPES[1], form, device, FORMS[form].shared)
    for count in 1, 3:
        world.fill([count])
        world.run()
        world.check()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("form", "shared"), [("mxfp4", "bf16"), ("ue8m0-mxfp4", "bf16"), ("block", "mxfp4")])
def test_shared_experts_may_have_another_format(device, form, shared, ranks):
    world = World(SHAPES[ranks], form, device, shared)
    world.fill(COUNTS[ranks])
    world.run()
    world.check()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("form", ["bf16", "block", "mxfp4", "ue8m0-mxfp4"])
@pytest.mark.parametrize(
    "activation",
    [
        {"activation_alpha": 1.702, "activation_beta": 1.0, "activation_clamp": 1.5},
        {"activation_alpha": 4},
        {"activation": "swiglustep", "activation_clamp": 0.5},
    ],
    ids=["alpha-beta", "alpha", "swiglustep"],
)
def test_the_other_activations(device, form, activation, ranks):
    world = World(SHAPES[ranks], form, device, None if "activation" in activation else FORMS[form].shared)
    world.fill(COUNTS[ranks])
    world.run(**activation)
    world.check(**activation)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("form", ["mxfp4", "ue8m0-mxfp4"])
def test_fp4_exponents_may_span_far_more_than_11(device, form, ranks):
    """In each row, a group of zeros has an exponent 30 to 60 above the rest, and another as far below."""

    def wide(*shape):
        codes = torch.randint(16, shape, dtype=torch.uint8).unflatten(-1, (-1, 32))
        exponents = torch.randint(-8, -4, codes.shape[:-1])
        highest, lowest = torch.rand(exponents.shape).argsort(-1)[..., :2].split(1, -1)
        codes.scatter_(-2, highest[..., None].expand(*highest.shape, 32), 0)
        exponents.scatter_add_(-1, highest, torch.randint(30, 60, highest.shape))
        exponents.scatter_add_(-1, lowest, -torch.randint(30, 60, lowest.shape))
        return fp4_pair(codes.flatten(-2), torch.exp2(exponents.float()))

    world = World(SHAPES[ranks], form, device)
    experts = [list(zip(wide(2, 2 * WIDTH, WIDTH), wide(2, WIDTH, WIDTH), strict=True)) for _ in range(ranks)]
    world.set_experts(*zip(*experts, strict=True))
    world.fill(COUNTS[ranks])
    world.run()
    world.check()


def test_small_fp4_exponents_count_beside_large_ones_that_meet_zeros(device):
    """No rule that looks only at the weights could tell which groups matter."""
    world = World(SHAPES[1], "mxfp4", device)
    scales = torch.exp2(torch.randint(-8, -4, (2, 2 * WIDTH, WIDTH // 32)).float())
    scales[..., 1] *= 2.0**24
    l1, l1_values = fp4_pair(torch.randint(16, (2, 2 * WIDTH, WIDTH), dtype=torch.uint8), scales)
    l2, l2_values = random_weight("mxfp4", 2, WIDTH, WIDTH)
    world.set_experts([(l1, l2)], [(l1_values, l2_values)])
    world.fill(COUNTS[1])
    world.symm[0].x.view(torch.uint8)[:, 32:64] = 0
    world.batches[0].x[:, 32:64] = 0
    world.run()
    world.check()


@pytest.mark.parametrize("form", ["bf16", "block", "ue8m0-mxfp4"])
def test_a_float32_y_and_the_hints_give_the_same_values(device, form):
    world = World(SHAPES[1], form, device)
    world.fill(COUNTS[1])
    world.run()
    for hint in {}, {"num_tokens_for_block_m": 70}, {"global_num_tokens": 70}, {"num_tokens_for_block_m": 0}:
        world.call(0, y=(y := torch.empty(70, WIDTH, device=device)), **hint)
        assert torch.equal(y, world.outputs[0].float())


@pytest.mark.parametrize("form", ["bf16", "block", "mxfp4", "ue8m0-mxfp4"])
def test_no_tokens_and_tokens_without_experts(device, form):
    world = World(SHAPES[1], form, device)
    for count in 0, 3, 70:
        world.fill([count])
        world.symm[0].topk_idx.fill_(-1)
        world.run()
        assert world.outputs[0].tolist() == [[0] * WIDTH] * count


@every_form
@pytest.mark.parametrize("ranks", SHAPES)
def test_a_graph_follows_new_tokens_and_routing(device, form, shared, ranks):
    """The first and the last rank are captured. The CPU has no graphs, so there they only act as if they were."""
    world, graphs = World(SHAPES[ranks], form, device, shared), {}
    first, *others = COUNTS[ranks]
    world.fill(COUNTS[ranks])
    for rank in {0, ranks - 1}:
        if device == "cuda":
            graphs[rank] = world.capture(rank)
        else:
            world.buffers[rank].runtime.is_capturing = lambda: True
    for counts in COUNTS[ranks], [first, *reversed(others[:-1]), *others[-1:]]:
        world.fill(counts)
        world.run(graphs=graphs)
        world.check()


def unfused(world, limit):
    """The steps of BF16 and of UE8M0 scales, from public calls on untransformed weights."""
    device, shape = world.device, world.shape

    def experts(rank, rows, weights, ends):
        expected = -(-int(world.arrivals[rank].sum()) // world.local)
        options = {"use_psum_layout": True, "expected_m_for_psum_layout": expected}

        def gemm(a, b, width):
            d = torch.zeros(len(weights), width, dtype=torch.bfloat16, device=device)
            if world.fp8:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, ends, recipe=(1, 1, 32), **options)
            else:
                deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ends, **options)
            return d

        gate, up = gemm(rows, world.weights[rank][0], 2 * world.intermediate).cpu().float().chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        h = gate * (1 / (1 + torch.exp(-gate.double()).float())) * up * weights.cpu()[:, None]
        h = deep_gemm.per_token_cast_to_fp8(h, True, 32, True) if world.fp8 else h.bfloat16()
        return gemm(moved(h, device), world.weights[rank][1], shape.hidden)

    batches = [
        Batch((b.x[:n], b.x_sf[:n]) if world.fp8 else b.x[:n], b.topk_idx[:n], b.topk_weights[:n])
        for b, n in zip(world.symm, map(len, world.outputs), strict=True)
    ]
    exchange = elastic.World(shape, device, allow_multiple_reduction=False)
    sent = exchange.dispatch(batches, do_expand=True, do_zero_padding=True, expert_alignment=128)
    results = [
        experts(rank, rows, weights, handle.psum_num_recv_tokens_per_expert)
        for rank, (rows, _, weights, handle, _) in enumerate(sent)
    ]
    return torch.cat(exchange.together(lambda rank, buffer: buffer.combine(results[rank], sent[rank][3])[0])).cpu()


@pytest.mark.parametrize("form", ["bf16", "ue8m0-mxfp4"])
@pytest.mark.parametrize(("ranks", "clamp"), [(1, None), (4, 1.0)])
def test_bf16_and_ue8m0_have_the_bits_of_the_unfused_calls(device, form, ranks, clamp):
    world = World(SHAPES[ranks], form, device)
    world.fill(COUNTS[ranks])
    world.run(activation_clamp=clamp)
    got, want = torch.cat(world.outputs).cpu(), unfused(world, clamp or torch.inf)
    if device == "cpu":
        assert same_bits(got, want)
    else:  # the approximate silu tips a rounding in a few tokens
        assert (got == want).all(1).sum() >= 0.7 * len(got)
        assert_near(got, want, 0.03)


@pytest.mark.parametrize("fp8", [False, True])
def test_the_activation_has_the_bits_of_the_cast_and_stops_at_the_last_end(device, fp8):
    """These gates have a sigmoid of exactly 1, on a GPU too."""
    gates, ups = (32 + 32 * torch.rand(9, 384)).bfloat16(), torch.randn(9, 384).bfloat16()
    weights = torch.rand(9) * torch.exp2(8 * torch.arange(9.0) - 32)
    gates[4], ups[4], weights[4], weights[5] = 64, 7, 1, 0  # the largest code exactly, and zeros
    h = gates.float() * ups.float() * weights[:, None]
    want = cast(h, True)[:2] if fp8 else (h.bfloat16(), None)
    got = [part if part is None else torch.zeros_like(part).to(device) for part in want]
    gate_up = torch.stack([gates.view(9, -1, 8), ups.view(9, -1, 8)], 2).view(9, -1)
    ends = torch.tensor([4, 7], dtype=torch.int32)
    core.Activate(gate_up.to(device), torch.inf, *layer_options(), *got, False, weights.to(device), ends.to(device))
    for part, expected in zip(got[: 1 + fp8], want, strict=False):
        assert same_bits(part[:7], expected[:7])
        assert not part[7:].cpu().view(torch.uint8).any()


def test_a_graph_has_room_for_every_slot_on_one_expert():
    world = World(Shape(2, 1920, 8, 2, 3), "bf16", "cpu", intermediate=8)
    world.fill([1920, 1920])
    for buffer in world.symm:
        buffer.topk_idx.fill_(1)
        buffer.handle.runtime.is_capturing = lambda: True
    world.run()
    assert same_bits(torch.cat(world.outputs), unfused(world, torch.inf))
