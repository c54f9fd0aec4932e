"""For the layer's local names: valid arguments, and a check of what came of those that were really passed.

The weights have one shape in BF16 and one in FP8, because a GPU compiles kernels for each.
"""

import torch
import torch.nn.functional as F

import deep_gemm
import moego
from support import gemm_entries
from support.draws import copied
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.reference import E4M3, dispatch_cast, integer_operand, random_operand, same_bits

EXPERTS = 3
SIZES = {False: (72, 40), True: (144, 128)}  # hidden and intermediate, by whether the experts are FP8
CASES = {}


def case(*fixed_strides):
    """From a draw and a device, a case gives the arguments, the call, and a check of its result."""
    return lambda prepare: CASES.setdefault(prepare.__name__, (prepare, fixed_strides))


def draw_clamp(draw):
    return draw.choice([None, 2, 1.5])


def draw_experts(draw):
    fp8 = draw.chance(0.6)
    weights, quantize = random_experts(EXPERTS, *SIZES[fp8], "cpu"), fp8 and draw.chance(0.4)
    if fp8 and not quantize:
        weights = [[values, scales / 32] for values, scales in (random_operand(w.shape, 128, "cpu") for w in weights)]
    return {"gate_up": weights[0], "down": weights[1], "quantize": quantize, "clamp": draw_clamp(draw)}, SIZES[fp8][0]


def draw_tokens(draw, hidden):
    leading = draw.choice([[], [draw.size(20)], [draw.size(20)], [draw.size(4), draw.size(4)], [1, 2, 1, 1, 1, 3, 1]])
    tensors = random_tokens(torch.Size(leading).numel(), hidden, EXPERTS, draw.choice([1, 2, 3, 32]), "cpu")
    x, topk_idx, topk_weights = (tensor.view(*leading, tensor.shape[1]) for tensor in tensors)
    return {
        "x": x,
        "topk_idx": topk_idx.to(draw.choice([torch.int32, torch.int64])),
        "topk_weights": topk_weights.to(draw.choice([torch.float32, torch.bfloat16, torch.half, torch.double])),
    }


def check_layer(result, x, topk_idx, topk_weights, gate_up, down, quantize, clamp, **_):
    def tidy(given):
        if isinstance(given, list):
            return [tidy(part) for part in given]
        return given.clone(memory_format=torch.contiguous_format).to(result.device)

    layer = moego.MoELayer(tidy(gate_up), tidy(down), quantize=quantize, clamp=clamp).requires_grad_(False)
    assert same_bits(result, layer(*tidy([x, topk_idx.long(), topk_weights.float()])))
    if layer.down_scales is None:  # expanded weights make FP8's errors add up, so those have no fair tolerance
        assert_near(result, plain_layer(x, topk_idx, topk_weights, gate_up, down, clamp and float(clamp)), 0.02)


@case()
def building_a_layer(draw, device):
    experts, hidden = draw_experts(draw)
    tokens = draw_tokens(draw, hidden)
    return (
        experts | {"group": None, "graph_tokens": 8},
        lambda **arguments: moego.MoELayer(**arguments)(**copied(tokens, device)),
        lambda result, **arguments: check_layer(result, **tokens, **arguments),
    )


@case()
def calling_a_layer(draw, device):
    experts, hidden = draw_experts(draw)
    layer = moego.MoELayer(**copied(experts, device)).requires_grad_(draw.chance(0.7))
    return draw_tokens(draw, hidden), layer, lambda result, **tokens: check_layer(result, **tokens, **experts)


@case("x")
def swiglu(draw, device):
    def check(result, x, clamp, use_fp8, round_scale):
        (gate, up), limit = x.double().chunk(2, -1), float(clamp or torch.inf)
        wide = moego.swiglu(x.contiguous().clone().to(device), clamp=clamp).cpu() if use_fp8 else result.cpu()
        want = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        torch.testing.assert_close(wide.double(), want, rtol=2**-8 + 1e-5, atol=1e-30)
        if use_fp8:
            casts = dispatch_cast(wide.view(-1, wide.shape[-1]), round_scale)
            for got, cast in zip(result, casts, strict=True):
                assert same_bits(got, cast.view(*x.shape[:-1], cast.shape[1]))

    leading = draw.choice([[], [draw.size(40)], [draw.size(4), draw.size(4)], [2, 1, 1, 1, 1, 3, 1]])
    x = (4 * torch.randn(*leading, 32 * draw.randint(1, 20))).bfloat16()
    options = {"clamp": draw_clamp(draw), "use_fp8": draw.chance(0.5), "round_scale": draw.chance(0.5)}
    return {"x": x} | options, moego.swiglu, check


def gated_gemm(draw, device, function, rows, grouping, product):
    """`product` is the ungated GEMM, with NaN in the rows that must be left alone. Its sums are exact."""
    fp8 = draw.chance(0.5)
    depth, width = SIZES[fp8]
    a, b = integer_operand((*rows, depth), 1, "cpu"), integer_operand((EXPERTS, 2 * width, depth), 128, "cpu")
    d = torch.full((*rows, width), 3.0).to(E4M3), torch.full((*rows, 1), 3.0)
    operands = {name: list(x) if fp8 else x[0].bfloat16() for name, x in zip("abd", (a, b, d), strict=True)}

    def check(result, a, b, d, clamp, round_scale, **grouping):
        result, d = (x if fp8 else [x] for x in (result, d))
        if d[0].numel():
            wide = product(a, b, torch.full((*d[0].shape[:-1], 2 * width), torch.nan).bfloat16(), **grouping)
            want = moego.swiglu(wide.to(device), clamp=clamp, use_fp8=fp8, round_scale=round_scale)
            for got, new, old in zip(result, want if fp8 else [want], d, strict=True):
                assert torch.equal(
                    got.cpu().float(), torch.where(wide[..., :1].isnan(), old.float(), new.cpu().float())
                )

    options = {"expected_m": draw.choice([1, 1000]), "clamp": draw_clamp(draw), "round_scale": draw.chance(0.5)}
    return operands | grouping | options, function, check


@case("d", "masked_m")
def swiglu_gemm_masked(draw, device):
    def product(a, b, d, masked_m, expected_m):
        return gemm_entries.masked("nt", a, b, d, masked_m)

    m = draw.size(70)
    grouping = {"masked_m": gemm_entries.ints([draw.randint(0, m) for _ in range(EXPERTS)])}
    return gated_gemm(draw, device, moego.swiglu_gemm_masked, [EXPERTS, m], grouping, product)


@case("d", "grouped_layout")
def swiglu_gemm_contiguous(draw, device):
    def product(a, b, d, grouped_layout, use_psum_layout, expected_m):
        wide = gemm_entries.contiguous("nt", a, b, d, grouped_layout, use_psum_layout, ensure_zero_padding=False)
        return wide if use_psum_layout else wide.masked_fill(grouped_layout[:, None] == -1, torch.nan)

    unit, sizes, has_ends = draw.choice([1, 24, 128]), [draw.size(40) for _ in range(EXPERTS)], draw.chance(0.5)
    deep_gemm.set_mk_alignment_for_contiguous_layout(unit)
    labels = [label for size in sizes for label in [draw.randint(-1, EXPERTS - 1)] * size]
    table = gemm_entries.ends_of(sizes, unit) if has_ends else labels
    m = table[-1] + draw.size(9) if has_ends else len(table)
    grouping = {"grouped_layout": gemm_entries.ints(table), "use_psum_layout": has_ends}
    return gated_gemm(draw, device, moego.swiglu_gemm_contiguous, [m], grouping, product)
