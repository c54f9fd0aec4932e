import re

import pytest
import torch

import deep_gemm
from support.einsum_entries import einsum_operands, einsum_reference, letters_of
from support.reference import bits, integer_operand, random_operand, same_bits

PROJECTION, BATCH_SUM = "bhr,hdr->bhd", "bmk,bnk->mn"
BY_HEADS = [PROJECTION, "bhd,hdr->bhr", "bhd,bhr->hdr"]
SIZES = {"b": 37, "h": 3, "d": 136, "r": 272}


def on_cpu(x):
    return [each.cpu() for each in x] if isinstance(x, list) else x if x is None else x.cpu()


def output(expr, sizes, dtype, device):
    return torch.randint(-9, 10, [sizes[letter] for letter in letters_of(expr)[2]], device=device).to(dtype)


def assert_exact(expr, a, b, d, c=None, **options):
    want = einsum_reference(expr, *map(on_cpu, (a, b, d, c)), **options)
    (deep_gemm.fp8_einsum if isinstance(a, list) else deep_gemm.einsum)(expr, a, b, d, c, **options)
    assert torch.equal(d.cpu(), want)


@pytest.mark.parametrize("use_cublaslt", [False, True])
@pytest.mark.parametrize("expr", BY_HEADS[:2])
def test_bf16_on_slices_of_wider_tensors(device, expr, use_cublaslt):
    a, b = (torch.cat([x, x], 2)[..., : x.shape[2]] for x in einsum_operands(expr, SIZES, device))
    wide = output(expr, SIZES, torch.bfloat16, device).repeat(1, 1, 2)
    d, beside = wide.chunk(2, 2)
    before = beside.clone()
    assert_exact(expr, a, b, d, use_cublaslt=use_cublaslt)
    assert torch.equal(beside, before)


@pytest.mark.parametrize("expr", BY_HEADS[:2])
def test_fp8_with_contiguous_operands(device, expr):
    a, b = ([x.contiguous() for x in pair] for pair in einsum_operands(expr, SIZES, device, (1, 128, 128)))
    assert_exact(expr, a, b, output(expr, SIZES, torch.bfloat16, device))


@pytest.mark.parametrize("in_place", [True, False])
def test_fp8_weight_gradients_are_added_to_c(device, in_place):
    expr, sizes = BY_HEADS[2], {"b": 300, "h": 3, "d": 37, "r": 136}
    a, b = ([x.contiguous() for x in pair] for pair in einsum_operands(expr, sizes, device, (1, 1, 128)))
    c, d = (output(expr, sizes, torch.float32, device) for _ in range(2))
    assert_exact(expr, a, b, d, d if in_place else c, recipe=(1, 1, 128))


@pytest.mark.parametrize("packs", [False, True])
def test_fp8_with_vllm_s_transposed_values_and_mn_major_scales(device, packs):
    sizes, recipe = SIZES | {"r": 640}, (1, 1 if packs else 128, 128)
    (values, scales), b = einsum_operands(PROJECTION, sizes, device, recipe, packs)
    mn_major = scales.new_zeros(3, scales.shape[2], 40).permute(2, 0, 1)[:37].copy_(scales)
    assert values.stride() == (640, 37 * 640, 1)
    assert_exact(PROJECTION, [values, mn_major], b, output(PROJECTION, sizes, torch.bfloat16, device), recipe=recipe)


@pytest.mark.parametrize(
    ("dtype", "accumulates"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)
@pytest.mark.parametrize(("batches", "m", "n", "k"), [(129, 64, 64, 64), (1, 64, 64, 64), (301, 5, 24, 13)])
def test_the_sum_over_batches(device, dtype, accumulates, batches, m, n, k):
    sizes = {"b": batches, "m": m, "n": n, "k": k}
    d = output(BATCH_SUM, sizes, dtype, device)
    assert_exact(BATCH_SUM, *einsum_operands(BATCH_SUM, sizes, device), d, d if accumulates else None)


@pytest.mark.parametrize("has_c", [False, True])
@pytest.mark.parametrize("expr", [*BY_HEADS, BATCH_SUM])
def test_without_a_batch_nothing_happens_or_the_sum_is_empty(device, expr, has_c):
    sizes = SIZES | {"b": 0, "m": 3, "n": 8, "k": 64}
    c, d = (output(expr, sizes, torch.bfloat16, device) for _ in range(2))
    deep_gemm.einsum(expr, *einsum_operands(expr, sizes, device), d, c if has_c else None)
    assert torch.equal(d, c if has_c else torch.zeros_like(d))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("splits", [(128, 64, 128), (128, 0, 0), (0, 8, 128), (128, 3, 128), (64, 64, 128), (3, 1, 5)])
def test_heads_have_the_bits_of_a_dense_gemm_and_untouched_gaps(device, splits, turned):
    (left, mid, right), heads, m = splits, 3, 37
    a, b = random_operand((m, 272), 1, device), random_operand((heads * (left + right), 272), 128, device)
    if turned:  # so that the GEMM needs a copy of it
        b = b[0].T.contiguous().T, b[1]
    dense = torch.empty(m, heads, left + right, dtype=torch.bfloat16, device=device)
    d = torch.randn(m, heads, left + mid + right, device=device).bfloat16()
    gaps = d[..., left : left + mid].clone()
    deep_gemm.fp8_gemm_nt(a, b, dense.flatten(1))
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d.flatten(1), splits)
    assert same_bits(d, torch.cat([dense[..., :left], gaps, dense[..., left:]], 2))


def calls(device):
    """One of each kind of plan. Gives the calls, their first operands' values and their outputs."""
    sizes = SIZES | {"m": 64, "n": 64, "k": 64}
    a, b = integer_operand((37, 272), 1, device), integer_operand((256, 272), 128, device)
    (x, w), (p, q) = (
        einsum_operands(PROJECTION, sizes, device, (1, 128, 128)),
        einsum_operands(BATCH_SUM, sizes, device),
    )
    shapes = (37, 3, 136), (64, 64), (37, 320), (37, 384)
    outputs = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes]

    def run():
        deep_gemm.fp8_einsum(PROJECTION, x, w, outputs[0])
        deep_gemm.einsum(BATCH_SUM, p, q, outputs[1])
        deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, outputs[2], (128, 64, 128))
        deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, outputs[3], (64, 64, 64))

    return run, [x[1], p, a[1]], outputs


def test_the_compile_mode_writes_nothing(device):
    run, _, outputs = calls(device)
    deep_gemm.set_compile_mode(1)
    run()
    assert not any(bits(d).any() for d in outputs)


@pytest.mark.gpu
def test_a_graph_replays_on_new_values():
    run, factors, outputs = calls("cuda")
    run()
    doubled = [2 * d for d in outputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for factor in factors:
        factor.mul_(2)
    graph.replay()
    assert all(d.any() and torch.equal(d, want) for d, want in zip(outputs, doubled, strict=True))


EINSUM_MISTAKES = {
    "expr is \"bhr,hdr->hbd\", but must be 'bhr,hdr->bhd'": lambda a, b, d: {"expr": "bhr,hdr->hbd"},
    "or, in BF16, 'bmk,bnk->mn'": lambda a, b, d: {"expr": BATCH_SUM},
    "expr has type None, but must be of type str": lambda a, b, d: {"expr": None},
    "a[0] has shape [3, 272], but must be 3-dimensional": lambda a, b, d: {"a": (a[0][0], a[1])},
    "a[0] has shape [37, 2, 272] and b[0] has shape [3, 136, 272], but in 'bhr,hdr->bhd' they must agree on the size "
    "of 'h'": lambda a, b, d: {"a": (a[0][:, :2], a[1])},
    "a[1] has shape [3, 37, 3], but must have shape [37, 3, 3]": lambda a, b, d: {"a": (a[0], a[1].transpose(0, 1))},
    "b[1] has shape [3, 2, 3], but must have shape [3, 136, 3]": lambda a, b, d: {"recipe": (1, 1, 128)},
    "b[1] has dtype int32 and the recipe gives a scale 128 rows": lambda a, b, d: {"b": (b[0], b[1].int())},
    "d has shape [3, 37, 136], but must have shape [37, 3, 136]": lambda a, b, d: {"d": d.transpose(0, 1)},
    "d has dtype float16, but must have dtype bfloat16 or float32": lambda a, b, d: {"d": d.half()},
    "d has strides [1, 37, 111], but": lambda a, b, d: {"d": d.view(136, 3, 37).permute(2, 1, 0)},
    "d is 132, but must be a multiple of 8": lambda a, b, d: {"b": (b[0][:, :132], b[1]), "d": d[..., :132]},
    "c has shape [36, 3, 136], but must have shape [37, 3, 136]": lambda a, b, d: {"c": d[1:].clone()},
    "must have d's strides [408, 136, 1]": lambda a, b, d: {"c": d.view(3, 37, 136).transpose(0, 1)},
}

HEAD_MISTAKES = {
    "head_splits has 2 entries": lambda a, b, d: {"head_splits": (128, 128)},
    "an entry of head_splits has type float": lambda a, b, d: {"head_splits": (128, 64.0, 128)},
    "an entry of head_splits is -1, but must be from 0": lambda a, b, d: {"head_splits": (128, -1, 128)},
    "head_splits is (0, 8, 0), but": lambda a, b, d: {"head_splits": (0, 8, 0)},
    "a divisor of the 256 rows of b[0]": lambda a, b, d: {"head_splits": (64, 64, 128)},
    "a[0] has shape [4, 64] and b[0] has shape [256, 128]": lambda a, b, d: {"a": (a[0][:, :64], a[1])},
    "d has shape [4, 256], but must have shape [4, 320]": lambda a, b, d: {"d": d[:, :256]},
    "b[1] has shape [1, 1], but must have shape [2, 1]": lambda a, b, d: {"b": (b[0], b[1][:1])},
    "d has shape [4, 320] and strides [0, 1], but": lambda a, b, d: {"d": d[:1].expand(4, 320)},
}


def refused(message):
    wrong_type = re.search(r"has (type|\d entries)", message)
    return pytest.raises(TypeError if wrong_type else RuntimeError, match=re.escape(message))


@pytest.mark.parametrize("message", EINSUM_MISTAKES)
def test_einsum_s_errors_show_the_caller_s_shapes(device, message):
    a, b = einsum_operands(PROJECTION, SIZES, device, (1, 128, 128))
    d = output(PROJECTION, SIZES, torch.bfloat16, device).zero_()
    with refused(message):
        deep_gemm.fp8_einsum(**{"expr": PROJECTION, "a": a, "b": b, "d": d} | EINSUM_MISTAKES[message](a, b, d))
    assert not d.any()


@pytest.mark.parametrize("message", HEAD_MISTAKES)
def test_the_errors_of_heads_show_the_caller_s_shapes(device, message):
    a, b = integer_operand((4, 128), 1, device), integer_operand((256, 128), 128, device)
    d = torch.zeros(4, 320, dtype=torch.bfloat16, device=device)
    arguments = {"a": a, "b": b, "d": d, "head_splits": (128, 64, 128)} | HEAD_MISTAKES[message](a, b, d)
    with refused(message):
        deep_gemm.fp8_gemm_nt_skip_head_mid(**arguments)
    assert not d.any()
