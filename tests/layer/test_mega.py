"""Mega MoE, against the public calls that it stands for and against plain PyTorch."""

import pytest
import torch
import torch.distributed as dist

import deep_gemm
from deep_gemm import _C
from moego._runtime.core import core
from moego._runtime.settings import layer_options
from support import elastic
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.ranks import Batch, Ranks, Shape, communicators
from support.reference import E2M1, E4M3, same_bits

MMA_TYPES = {True: "fp8xfp4", False: "bf16xbf16"}
CALLS = {True: deep_gemm.fp8_fp4_mega_moe, False: deep_gemm.bf16_mega_moe}
FOUR, FOUR_COUNTS = Shape(4, 40, hidden=256, experts=8, topk=5), (1, 0, 40, 9)

both_types = pytest.mark.parametrize("fp8", [False, True])


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", "20")


def random_fp4(count, rows, depth, device):
    """A pair, whose scales differ enough for a misplaced one to show, and the values that it stands for."""
    codes = torch.randint(16, (count, rows, depth), dtype=torch.uint8)
    scales = torch.exp2(torch.randint(-8, -4, (count, rows, depth // 32)).float())
    words = deep_gemm.transform_sf_into_required_layout(scales.to(device), rows, depth, (1, 32), count)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8).to(device)
    return (data, words), E2M1[codes.int()] * scales.repeat_interleave(32, -1)


def cast(rows, device):
    return tuple(part.to(device) for part in deep_gemm.per_token_cast_to_fp8(rows.cpu(), True, 32, True))


class World(Ranks):
    """Ranks with a buffer and random experts each."""

    def __init__(self, shape, intermediate, fp8, device):
        super().__init__(shape, device, intermediate=intermediate, mma_type=MMA_TYPES[fp8])
        self.symm, self.buffers = self.buffers, [buffer.handle for buffer in self.buffers]
        self.intermediate, self.fp8, self.local = intermediate, fp8, shape.experts // shape.ranks
        self.weights, self.values = zip(*(self._random_experts() for _ in self.symm), strict=True)
        self.transformed = [deep_gemm.transform_weights_for_mega_moe(*weights) for weights in self.weights]

    @staticmethod
    def build(shape, comm, timeout_seconds, intermediate, **options):
        sizes = shape.experts, shape.capacity, shape.topk, shape.hidden, intermediate
        return deep_gemm.get_symm_buffer_for_mega_moe(None, *sizes, comm=comm, **options)

    def _random_experts(self):
        hidden, width = self.shape.hidden, self.intermediate
        if not self.fp8:
            return [random_experts(self.local, hidden, width, self.device)] * 2
        shapes = (2 * width, hidden), (hidden, width)
        return list(zip(*(random_fp4(self.local, *shape, self.device) for shape in shapes), strict=True))

    def fill(self, counts):
        """Some slots have no expert, and some repeat one."""
        shape, self.batches = self.shape, []
        self.outputs = [torch.full((n, shape.hidden), torch.nan).bfloat16().to(self.device) for n in counts]
        for count, buffer in zip(counts, self.symm, strict=True):
            x, topk_idx, weights = random_tokens(count, shape.hidden, shape.experts, shape.topk, self.device)
            if self.fp8:
                x = cast(x, self.device)
                buffer.x_sf[:count] = x[1]
            buffer.x[:count].copy_(x[0] if self.fp8 else x)
            buffer.topk_idx[:count], buffer.topk_weights[:count] = topk_idx, weights
            self.batches.append(Batch(x, topk_idx, weights))
        chosen = torch.cat([batch.topk_idx.cpu().flatten() for batch in self.batches])
        self.arrivals = torch.bincount(chosen + 1, minlength=shape.experts + 1)[1:].view(shape.ranks, -1)
        if self.device == "cuda" and shape.ranks > 1:
            self._load_kernels()

    def _load_kernels(self):
        """A rank that loaded one later would wait for its peers' kernels, which wait for it."""
        if not hasattr(self, "_alone"):
            shape = Shape(1, 384, self.shape.hidden, self.local, self.shape.topk)
            self._alone = World(shape, self.intermediate, self.fp8, self.device)
        alone = self._alone
        alone.fill([384])
        for slots in self.arrivals.sum(1).tolist():
            alone.symm[0].topk_idx.fill_(-1).view(-1)[:slots] = 0
            alone.call(0)

    def call(self, rank, **named):
        l1_weights, l2_weights = self.transformed[rank]
        given = {"y": self.outputs[rank], "l1_weights": l1_weights, "l2_weights": l2_weights}
        CALLS[self.fp8](**given | {"sym_buffer": self.symm[rank]} | named)

    def _unfused_experts(self, rank, rows, weights, ends, limit):
        expected = -(-int(self.arrivals[rank].sum()) // self.local)  # for the tiles that have been compiled already
        options = {"use_psum_layout": True, "expected_m_for_psum_layout": expected}

        def gemm(a, b, width):
            d = torch.zeros(len(weights), width, dtype=torch.bfloat16, device=self.device)
            if self.fp8:
                deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, ends, recipe=(1, 1, 32), **options)
            else:
                deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ends, **options)
            return d

        gate, up = gemm(rows, self.weights[rank][0], 2 * self.intermediate).cpu().float().chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        h = gate * (1 / (1 + torch.exp(-gate.double()).float())) * up * weights.cpu()[:, None]
        h = cast(h, self.device) if self.fp8 else h.bfloat16().to(self.device)
        return gemm(h, self.weights[rank][1], self.shape.hidden)

    def unfused(self, limit):
        if not hasattr(self, "_exchange"):
            self._exchange = elastic.World(self.shape, self.device, allow_multiple_reduction=False)
        sent = self._exchange.dispatch(self.batches, do_expand=True, do_zero_padding=True, expert_alignment=128)
        results = [
            self._unfused_experts(rank, rows, weights, handle.psum_num_recv_tokens_per_expert, limit)
            for rank, (rows, _, weights, handle, _) in enumerate(sent)
        ]
        return self._exchange.together(lambda rank, buffer: buffer.combine(results[rank], sent[rank][3])[0])

    def plain(self, batch, clamp):
        x = batch.x
        if self.fp8:
            x = x[0].cpu().float() * deep_gemm.unpack_ue8m0_from_int(x[1].cpu()).repeat_interleave(32, -1)
        experts = map(torch.cat, zip(*self.values, strict=True))
        return plain_layer(x, batch.topk_idx, batch.weights, *experts, clamp)

    def check(self, clamp=None):
        got, want = torch.cat(self.outputs).cpu(), torch.cat(self.unfused(clamp or torch.inf)).cpu()
        if self.device == "cpu":
            assert same_bits(got, want)
        else:  # the approximate silu tips a rounding in a few tokens
            assert (got == want).all(1).sum() >= 0.7 * len(got)
            assert_near(got, want, 0.03)
        assert_near(got, torch.cat([self.plain(batch, clamp) for batch in self.batches]), 0.06 if self.fp8 else 0.01)


@both_types
@pytest.mark.parametrize(
    ("shape", "intermediate", "counts", "clamp"),
    [(Shape(1, 70, 256, 36, 4), 128, [70], None), (FOUR, 384, FOUR_COUNTS, 1.0)],
)
def test_it_has_the_bits_of_the_unfused_calls_and_is_near_pytorch(device, fp8, shape, intermediate, counts, clamp):
    world = World(shape, intermediate, fp8, device)
    stats = [torch.full((world.local,), 7, dtype=torch.int32, device=device) for _ in counts]
    world.fill(counts)
    world.together(lambda r, _: world.call(r, cumulative_local_expert_recv_stats=stats[r], activation_clamp=clamp))
    world.check(clamp)
    assert torch.stack(stats).tolist() == (7 + world.arrivals).tolist()


@both_types
def test_the_activation_has_the_bits_of_the_cast_and_stops_at_the_last_end(device, fp8):
    """These gates have a sigmoid of exactly 1, on a GPU too."""
    gates, ups = (32 + 32 * torch.rand(9, 384)).bfloat16(), torch.randn(9, 384).bfloat16()
    weights = torch.rand(9) * torch.exp2(8 * torch.arange(9.0) - 32)
    gates[4], ups[4], weights[4], weights[5] = 64, 7, 1, 0  # the largest code exactly, and zeros
    h = gates.float() * ups.float() * weights[:, None]
    want = cast(h, "cpu") if fp8 else (h.bfloat16(), None)
    got = [part if part is None else torch.zeros_like(part).to(device) for part in want]
    gate_up = torch.stack([gates.view(9, -1, 8), ups.view(9, -1, 8)], 2).view(9, -1)
    ends = torch.tensor([4, 7], dtype=torch.int32)
    core.Activate(gate_up.to(device), torch.inf, *layer_options(), *got, False, weights.to(device), ends.to(device))
    for part, expected in zip(got[: 1 + fp8], want, strict=False):
        assert same_bits(part[:7], expected[:7])
        assert not part[7:].cpu().view(torch.uint8).any()


@both_types
def test_no_tokens_and_tokens_without_experts(device, fp8):
    world = World(Shape(1, 8, 256, 1, 2), 128, fp8, device)
    for count in 0, 3:
        world.fill([count])
        world.symm[0].topk_idx.fill_(-1)
        world.call(0)
        assert world.outputs[0].tolist() == [[0] * 256] * count


@both_types
def test_a_captured_rank_follows_new_tokens_beside_eager_ones(device, fp8):
    """The CPU has no graphs, so there rank 3 only acts as if it were captured."""
    world = World(FOUR, 384, fp8, device)
    world.fill(FOUR_COUNTS)
    captured = world.outputs[3]
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            world.call(3)
    else:
        world.symm[3]._mega.exchange.runtime.is_capturing = lambda: True
    for counts in FOUR_COUNTS, (40, 3, 0, 9):
        world.fill(counts)
        world.outputs[3] = captured
        world.together(lambda rank, _: graph.replay() if (rank, device) == (3, "cuda") else world.call(rank))
        world.check()


def test_a_graph_has_room_for_every_slot_on_one_expert():
    world = World(Shape(2, 384, 8, 2, 3), 8, False, "cpu")
    world.fill([384, 384])
    for buffer, batch in zip(world.symm, world.batches, strict=True):
        buffer.topk_idx[:384].copy_(batch.topk_idx.fill_(1))
        buffer._mega.exchange.runtime.is_capturing = lambda: True
    world.together(lambda rank, _: world.call(rank))
    assert all(map(same_bits, world.outputs, world.unfused(torch.inf)))


def test_the_weights_are_permuted_as_engines_do_it_themselves(device):
    def interleaved(old):
        gates, ups = old.cpu().chunk(2, 1)
        return torch.stack([(gates, ups)[row % 16 // 8][:, row // 16 * 8 + row % 8] for row in range(old.shape[1])], 1)

    def shuffled(old):
        new = old.cpu().clone()
        for first in range(0, old.shape[1], 128):
            for i in range(4):
                new[:, first + i : first + 128 : 4] = old[:, first + 32 * i :][:, :32]
        return new

    l1, l2 = random_fp4(2, 512, 256, device)[0], random_fp4(2, 256, 256, device)[0]
    wide = random_experts(2, 16, 24, device)
    got = [tensor for pair in deep_gemm.transform_weights_for_mega_moe(l1, l2) for tensor in pair]
    got += deep_gemm.transform_weights_for_mega_moe(*wide)
    want = interleaved(l1[0]), shuffled(interleaved(l1[1])), l2[0], shuffled(l2[1]), interleaved(wide[0]), wide[1]
    for new, expected, old in zip(got, want, (*l1, *l2, *wide), strict=True):
        assert torch.equal(new.cpu(), expected.cpu())
        assert (new.stride(), new.device) == (old.stride(), old.device)
    for arguments, message in [
        ((l1, l2, "gelu"), "activation is 'gelu', but must be 'swiglu'"),
        ((l1, wide[1]), "l2_weights has type Tensor, but must be a tuple"),
        (((l1[0], l1[1].float()), l2), r"l1_weights\[1\] is torch.float32 \[2, 512, 2\], but must be torch.int32"),
        ((l1, (l2[0], l1[1])), r"l2_weights\[1\] has shape \[2, 512, 2\], but must have a row for each"),
        ((wide[0][:, :40], wide[1]), "with a multiple of 16 rows"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            deep_gemm.transform_weights_for_mega_moe(*arguments)


@both_types
def test_a_buffer_on_a_process_group(device, fp8):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        buffer = deep_gemm.mega.SymmBuffer(dist.group.WORLD, 4, 385, 3, 256, 128, 768, MMA_TYPES[fp8], device=device)
        assert (buffer.group, buffer.num_max_tokens_per_rank, buffer.num_topk) == (dist.group.WORLD, 1920, 3)
    finally:
        dist.destroy_process_group()
    assert 2 * _C.get_token_alignment_for_mega_moe() == 768
    views = [buffer.x, buffer.topk_idx, buffer.topk_weights, *[buffer.x_sf] * fp8]
    kinds = [(E4M3 if fp8 else torch.bfloat16, 256), (torch.int64, 3), (torch.float32, 3), *[(torch.int32, 2)] * fp8]
    assert [(v.dtype, *v.shape, *v.stride()) for v in views] == [(kind, 768, width, width, 1) for kind, width in kinds]
    assert (buffer.x_sf is None, buffer.l2_acts_sf is None, buffer.l2_acts.shape) == (not fp8, not fp8, (0, 128))
    assert buffer.buffer.nbytes == sum(view.nbytes for view in views)
    buffer.destroy()
    buffer.destroy()
    with pytest.raises(RuntimeError, match="sym_buffer has been destroyed"):
        CALLS[fp8](None, None, None, buffer)


def test_mistakes_in_a_buffer_are_named():
    sizes = {"num_experts": 4, "num_max_tokens_per_rank": 8, "num_topk": 2, "hidden": 128, "intermediate_hidden": 128}
    world = World(Shape(2, hidden=8), 8, False, "cpu")
    for named, message in [
        ({"num_experts": 3}, "num_experts is 3, but must be a multiple of the number of ranks, 2"),
        ({"num_max_tokens_per_rank": 0}, "num_max_tokens_per_rank is 0, but must be from 1 to 32768"),
        ({"num_topk": 2.0}, "num_topk has type float"),
        ({"hidden": 192}, "hidden is 192, but must be a multiple of 128"),
        ({"intermediate_hidden": 256}, "intermediate_hidden=256, fp8=True), but all must have the same"),
        ({"mma_type": "mxf4xmxf4"}, "mma_type is 'mxf4xmxf4', but must be 'fp8xfp4' or 'bf16xbf16'"),
        ({"use_fp8_dispatch": False}, "use_fp8_dispatch is False, but must agree with mma_type='fp8xfp4'"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
    ]:
        given = [sizes | changes | {"comm": comm} for changes, comm in zip(({}, named), communicators(2), strict=True)]
        errors = world.errors(
            lambda r, _, at=given: deep_gemm.get_symm_buffer_for_mega_moe(None, **at[r], device="cpu")
        )
        assert [message in error for error in errors] == [True, True]


def test_mistakes_in_a_call_are_named(device):
    world = World(Shape(1, 20, 256, 2, 2), 128, True, device)
    world.fill([20])
    (l1, l2), [y] = world.transformed[0], world.outputs
    for named, message in [
        ({"y": y.float()}, "y has dtype float32, but must have dtype bfloat16"),
        ({"y": y[:, :128]}, r"y has shape \[20, 128\], but must have shape \[20, 256\]"),
        ({"y": y.new_empty(1921, 256)}, "y has 1921 rows, but may have at most 1920"),
        ({"l1_weights": l2}, r"l1_weights\[0\] has shape \[2, 256, 64\], but must have shape \[2, 256, 128\]"),
        ({"l1_weights": l1[0]}, "l1_weights has type Tensor, but must be a tuple"),
        ({"l2_weights": (l2[0], l2[1].float())}, r"l2_weights\[1\] has dtype float32, but must have dtype int32"),
        ({"l2_weights": (l2[0].mT.contiguous().mT, l2[1])}, "the last must be 1"),
        ({"sym_buffer": None}, "sym_buffer has type NoneType"),
        ({"cumulative_local_expert_recv_stats": y}, "cumulative_local_expert_recv_stats has dtype bfloat16"),
        ({"recipe": (1, 1, 128)}, r"recipe is \(1, 1, 128\), but must be \(1, 1, 32\)"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"activation_clamp": -1}, "activation_clamp is -1, but must be None or positive"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            world.call(0, **named)
    with pytest.raises(RuntimeError, match="sym_buffer has mma_type 'fp8xfp4', but this function needs 'bf16xbf16'"):
        deep_gemm.bf16_mega_moe(y, l1, l2, world.symm[0])
    world.call(0)
    world.check()


@pytest.mark.parametrize("hosts", [None, "aaab"])
def test_a_mistake_on_one_rank_reaches_the_others_and_leaves_them_in_step(hosts):
    world = World(Shape(4, 40, 24, 8, 5, hosts), 40, False, "cpu")
    world.fill(FOUR_COUNTS)
    errors = world.errors(lambda rank, _: world.call(rank, activation="gelu" if rank == 3 else "swiglu"))
    assert all("rank 3 rejected its own arguments" in error for error in errors[:3])
    assert "activation is 'gelu'" in errors[3]
    world.symm[2].topk_idx[5, 1] = 8
    errors = world.errors(lambda rank, _: world.call(rank))
    assert "topk_idx" in errors[2]
    assert all("rank 2" in errors[rank] for rank in (0, 1, 3))
    world.fill(FOUR_COUNTS)
    assert world.errors(lambda rank, _: world.call(rank)) == [None] * 4
    world.check()
