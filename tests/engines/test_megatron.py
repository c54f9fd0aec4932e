"""Megatron-Core's call sequences, against a MoE layer in plain PyTorch."""

import weakref

import pytest
import torch

import deep_gemm
from support.engines import kernels
from support.engines.megatron import ExchangeV1, ExchangeV2, check_training_step
from support.layers import assert_near
from support.reference import same_bits

RANKS = 2

both_versions = pytest.mark.parametrize("version", [ExchangeV1, ExchangeV2], ids=["v1", "v2"])
overlap_or_not = pytest.mark.parametrize("overlap", [False, True], ids=["in-line", "overlapped"])


@both_versions
@overlap_or_not
def test_training_steps_keep_one_buffer(me, version, overlap):
    exchange = version(me.group, overlap)
    for tokens in (40 + 30 * me.rank, 5 * me.rank):
        check_training_step(me, exchange, tokens, widths=[256, 256, 256])
    assert exchange.buffers_built == 1


@both_versions
@overlap_or_not
def test_handles_outlive_a_buffer_that_a_wider_layer_replaces(me, version, overlap):
    exchange = version(me.group, overlap)
    first = weakref.ref(exchange.look_up(me.batch(1, 256).x))
    check_training_step(me, exchange, 30, widths=[256, 2048])
    assert (exchange.buffers_built, first()) == (2, None)


def test_the_batch_invariant_mode_finds_its_names():
    names = "bf16_gemm_nn", "m_grouped_bf16_gemm_nt_contiguous", "k_grouped_bf16_gemm_tn_contiguous"
    assert [name for name in names if not hasattr(deep_gemm, name)] == []


def test_a_dense_row_has_the_same_bits_in_every_run_and_batch(device):
    a, weight = (torch.randn(shape).bfloat16().to(device) for shape in ((300, 512), (256, 512)))

    def product(rows, b):
        d = kernels.garbage(len(rows), b.shape[1], device=device)
        deep_gemm.bf16_gemm_nn(rows, b, d)
        return d

    for b in (weight.T, weight.T.contiguous()):  # a linear layer's forward pass, and its backward pass
        whole = product(a, b)
        assert_near(whole, a.cpu().float() @ b.cpu().float(), 0.003)
        for rows in (slice(0, 300), slice(7, 8), slice(100, 170)):
            assert same_bits(product(a[rows], b), whole[rows])


class GroupedLinear(torch.autograd.Function):
    """Each expert's rows are padded with zeros to `sizes`."""

    @staticmethod
    def forward(ctx, rows, weights, m_indices, sizes):
        ctx.save_for_backward(rows, weights, m_indices)
        ctx.sizes = sizes
        return GroupedLinear.product(rows, weights, m_indices)

    @staticmethod
    def backward(ctx, gradient):
        (rows, weights, m_indices), gradient = ctx.saved_tensors, gradient.contiguous()
        d = kernels.garbage(*weights.shape, dtype=torch.float32, device=rows.device)
        sizes = torch.tensor(ctx.sizes, dtype=torch.int32, device=rows.device)
        deep_gemm.k_grouped_bf16_gemm_tn_contiguous(gradient, rows, d, ctx.sizes, sizes, torch.zeros_like(d))
        return GroupedLinear.product(gradient, weights.mT.contiguous(), m_indices), d.bfloat16(), None, None

    @staticmethod
    def product(rows, weights, m_indices):
        gemm = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
        return kernels.multiply(lambda a, b, d: gemm(a, b, d, m_indices), rows, weights)


def test_grouped_rows_and_their_gradients_have_the_same_bits_in_every_batch(device):
    rows, weights, target = (torch.randn(shape).bfloat16() for shape in ((3, 200, 512), (3, 256, 512), (3, 200, 256)))

    def step(counts):
        """Returns the output and the gradients for the first `counts` rows of each expert, after checking them."""
        sizes = [deep_gemm.align(count, deep_gemm.get_m_alignment_for_contiguous_layout()) for count in counts]
        real = torch.cat([torch.arange(size) < count for size, count in zip(sizes, counts, strict=True)])
        m_indices = torch.repeat_interleave(torch.tensor(sizes)).masked_fill(~real, -1).int()
        used = torch.arange(200) < torch.tensor(counts)[:, None]

        def padded(x):
            return x.new_zeros(len(real), x.shape[2]).index_put((real,), x[used]).to(device)

        leaves = padded(rows).requires_grad_(), weights.detach().to(device).requires_grad_()
        output = GroupedLinear.apply(*leaves, m_indices.to(device), sizes)
        of_rows, of_weights = torch.autograd.grad(output, leaves, padded(target))
        output, of_rows = output.detach().cpu()[real], of_rows.cpu()[real]
        assert_near(output, (rows.float() @ weights.float().mT)[used], 0.003)
        assert_near(of_rows, (target.float() @ weights.float())[used], 0.003)
        assert_near(of_weights, (target * used[:, :, None]).float().mT @ rows.float(), 0.003)
        return torch.cat([output, of_rows], 1).split(counts)

    for large, small in zip(step([200, 130, 77]), step([1, 0, 40]), strict=True):
        assert same_bits(large[: len(small)], small)
