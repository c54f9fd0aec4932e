"""Ranks that run Mega MoE in each of its forms, and the same layer in plain PyTorch."""

import os
from typing import NamedTuple

import pytest
import torch

import deep_gemm
from support.layers import assert_near, random_tokens
from support.ranks import Batch, Ranks
from support.reference import E2M1, E4M3, dequantise, pack_exponents

WIDTH = 256  # of tokens and of activations: two blocks, so that the order of their scales shows


class Form(NamedTuple):
    weights: str
    shared: str | None  # the format that engines give its shared experts
    use_ue8m0: bool = False
    is_sglang: bool = False


FORMS = {
    "bf16": Form("bf16", "bf16"),
    "block": Form("block", "block"),
    "sglang": Form("block", None, is_sglang=True),
    "mxfp4": Form("mxfp4", "mxfp8"),
    "mxfp8": Form("mxfp8", "mxfp8"),
    "ue8m0-mxfp4": Form("mxfp4", "mxfp8", use_ue8m0=True),
    "ue8m0-mxfp8": Form("mxfp8", "mxfp8", use_ue8m0=True),
}


def runs_hopper_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and os.environ.get("MOEGO_PORTABLE", "0") in ("", "0")


def packed(scales):
    """Powers of two as exponents, four to a word, in contiguous columns as engines keep them."""
    return pack_exponents(scales.flatten(0, -2)).view(*scales.shape[:-1], -1).mT.contiguous().mT


def unpacked(words):
    return torch.exp2(words.cpu().contiguous().view(torch.uint8).double() - 127)


def fp4_pair(codes, scales):
    """Returns the pair, and the values that it stands for."""
    values = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8)
    return (values, packed(scales)), E2M1[codes.int()] * scales.repeat_interleave(32, -1)


def random_weight(kind, *shape):
    """Returns a weight whose scales differ enough for a misplaced one to show, and the values that it stands for."""
    *experts, rows, depth = shape
    if kind == "bf16":
        return [(torch.randn(shape) * depth**-0.5).bfloat16()] * 2
    scales = torch.exp2(torch.randint(-8, -4, (*experts, rows, depth // 32)).float())
    if kind == "mxfp4":
        return fp4_pair(torch.randint(16, shape, dtype=torch.uint8), scales)
    values = (3 * torch.randn(shape)).to(E4M3)
    if kind == "mxfp8":
        return (values, packed(scales)), values.float() * scales.repeat_interleave(32, -1)
    pair = values, torch.exp2(3 * torch.rand(*experts, rows // 128, depth // 128) - 7.5)
    return pair, dequantise(pair, 128).float()


def random_experts(kind, experts, hidden, intermediate):
    """Returns `(l1, l2)`, and the values that they stand for. `experts` is the shape of the stack."""
    shapes = (*experts, 2 * intermediate, hidden), (*experts, hidden, intermediate)
    return tuple(zip(*(random_weight(kind, *shape) for shape in shapes), strict=True))


def moved(weights, device):
    return weights.to(device) if isinstance(weights, torch.Tensor) else tuple(moved(part, device) for part in weights)


def cast(x, use_ue8m0, group=None, floor=1e-4):
    """Returns the codes, their scales as a buffer takes them, and the values that they stand for."""
    groups = x.cpu().float().unflatten(1, (-1, group or (32 if use_ue8m0 else 128)))
    scales = groups.abs().nan_to_num(0).amax(2).clamp(min=floor) / torch.tensor(448.0)
    if use_ue8m0:
        scales = scales.double().log2().ceil().exp2().float()
    codes = (groups * (1 / scales[..., None])).clamp(-448, 448).to(E4M3)
    values = codes.float() * scales[..., None]
    return codes.flatten(1), pack_exponents(scales) if use_ue8m0 else scales, values.flatten(1)


def plain_expert(x, l1, l2, activation="swiglu", activation_clamp=None, activation_alpha=1, activation_beta=0):
    limit = activation_clamp or torch.inf
    gate, up = (x @ l1.float().T).chunk(2, -1)
    if activation == "swiglustep":
        gate = (gate * gate.sigmoid()).clamp(max=limit)
    else:
        gate = gate.clamp(max=limit) * (activation_alpha * gate.clamp(max=limit)).sigmoid()
    return gate * (up.clamp(-limit, limit) + activation_beta) @ l2.float().T


def interleaved(old, run=8):
    gates, ups = old.chunk(2, -2)
    rows = [(gates, ups)[row // run % 2][..., row // (2 * run) * run + row % run, :] for row in range(old.shape[-2])]
    return torch.stack(rows, -2)


def shuffled(old):
    new = old.clone()
    for first in range(0, old.shape[-2], 128):
        for i in range(4):
            new[..., first + i : first + 128 : 4, :] = old[..., first + 32 * i : first + 32 * i + 32, :]
    return new


class World(Ranks):
    """Ranks with a buffer and random experts each. `shared` is the format of two shared experts, which all have."""

    def __init__(self, shape, form, device, shared=None, intermediate=WIDTH):
        self.form = form = FORMS[form]
        if form.weights == "block" and device == "cuda" and not runs_hopper_kernels():
            pytest.skip("block FP8 needs Hopper")
        self.fp8, self.shared, self.intermediate = form.weights != "bf16", shared, intermediate
        super().__init__(shape, device)
        self.symm, self.buffers = self.buffers, [buffer.handle for buffer in self.buffers]
        self.local = shape.experts // shape.ranks
        drawn = [random_experts(form.weights, [self.local], shape.hidden, intermediate) for _ in self.symm]
        self.set_experts(*zip(*drawn, strict=True))
        if shared:
            weights, self.shared_values = random_experts(shared, [], shape.hidden, 2 * intermediate)
            self.shared_weights = self._transform(moved(weights, device))

    def build(self, shape, comm, timeout_seconds, device):
        sizes = shape.experts, shape.capacity, shape.topk, shape.hidden, self.intermediate
        if self.form.is_sglang:
            return deep_gemm.get_symm_buffer_for_sm90_mega_moe(None, *sizes, device=device, comm=comm)
        return deep_gemm.get_symm_buffer_for_mega_moe(
            *(None, *sizes, 2 if self.shared else 0),
            mma_type={"bf16": "bf16xbf16", "mxfp4": "fp8xfp4"}.get(self.form.weights, "fp8xfp8"),
            shared_dtype=torch.bfloat16 if self.shared == "bf16" else None,
            use_ue8m0=self.form.use_ue8m0,
            device=device,
            comm=comm,
        )

    def set_experts(self, weights, values):
        self.weights, self.values = moved(weights, self.device), values
        self.transformed = list(map(self._transform, self.weights))

    def _transform(self, weights):
        if self.form.is_sglang:
            return deep_gemm.transform_weights_for_mega_moe_sm90(*weights)
        return deep_gemm.transform_weights_for_mega_moe(*weights, arch_major=10 if self.form.use_ue8m0 else 9)

    def fill(self, counts):
        """Some slots have no expert, and some repeat one. A tensor keeps its address while its rank's count stays."""
        shape, self.batches = self.shape, []
        if not hasattr(self, "_all_outputs"):
            self._all_outputs, self._all_tokens = ([x.x.bfloat16().clone() for x in self.symm] for _ in range(2))
        self.outputs = [y[:count].fill_(torch.nan) for y, count in zip(self._all_outputs, counts, strict=True)]
        self.tokens = [x[:count] for x, count in zip(self._all_tokens, counts, strict=True)]
        for tokens, buffer in zip(self.tokens, self.symm, strict=True):
            x, topk_idx, weights = random_tokens(count := len(tokens), shape.hidden, shape.experts, shape.topk, "cpu")
            tokens.copy_(x)
            if self.fp8:
                buffer.x[:count], buffer.x_sf[:count], x = cast(x, self.form.use_ue8m0)
            else:
                buffer.x[:count] = x
            buffer.topk_idx[:count], buffer.topk_weights[:count] = topk_idx, weights
            self.batches.append(Batch(x.float(), topk_idx, weights))
        chosen = torch.cat([batch.topk_idx.flatten() for batch in self.batches])
        self.arrivals = torch.bincount(chosen + 1, minlength=shape.experts + 1)[1:].view(shape.ranks, -1)

    def call(self, rank, **named):
        l1_weights, l2_weights = self.transformed[rank]
        given = dict(y=self.outputs[rank], l1_weights=l1_weights, l2_weights=l2_weights, sym_buffer=self.symm[rank])
        if self.shared:
            given["shared_l1_weights"], given["shared_l2_weights"] = self.shared_weights
        if self.fp8 and self.shared == "bf16":
            given["x_bf16"] = self.tokens[rank]
        name = "fp8_mega_moe" if self.form.is_sglang else "fp8_fp4_mega_moe" if self.fp8 else "bf16_mega_moe"
        getattr(deep_gemm, name)(**given | named)

    def capture(self, rank, **named):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.call(rank, **named)
        return graph

    def run(self, counters=None, graphs=(), **named):
        """Has every rank make its call, or replay it if it is in `graphs`."""

        def options(rank):
            return named | {"cumulative_local_expert_recv_stats": counters and counters[rank]}

        # A rank that loaded a kernel later would wait for its peers' kernels, which wait for it.
        for rank in range(self.shape.ranks) if self.device == "cuda" and self.shape.ranks > 1 else ():
            self.capture(rank, **options(rank))
        self.together(lambda rank, _: graphs[rank].replay() if rank in graphs else self.call(rank, **options(rank)))
        for buffer in self.buffers:
            buffer.synchronize()

    def plain(self, rank, **activation):
        batch, total = self.batches[rank], 0
        for expert, (l1, l2) in enumerate(zip(*map(torch.cat, zip(*self.values, strict=True)), strict=True)):
            weights = (batch.weights * (batch.topk_idx == expert)).sum(-1, keepdim=True)
            total = total + weights * plain_expert(batch.x, l1, l2, **activation)
        if self.shared:
            x = self.tokens[rank].cpu().float() if self.shared == "bf16" else batch.x
            total = total + plain_expert(x, *self.shared_values, **activation)
        return total

    def check(self, **activation):
        """The tolerance in FP8 is for the cast of the activations, which the reference does not make."""
        want = torch.cat([self.plain(rank, **activation) for rank in range(self.shape.ranks)])
        assert_near(torch.cat(self.outputs), want, 0.04 if self.fp8 else 0.01)
