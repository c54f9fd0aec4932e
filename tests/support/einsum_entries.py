"""The einsums and the GEMM with gaps in its heads: valid arguments whose sums are exact, and what they mean."""

import torch

import deep_gemm
from support.draws import SAME_AS_D, Entry
from support.gemm_entries import numbers, packed, result, weights
from support.reference import integer_operand

# The letters of a and of b in the order of a stack of K-major matrices.
K_MAJOR = {
    "bhr,hdr->bhd": ("hbr", "hdr"),
    "bhd,hdr->bhr": ("hbd", "hrd"),
    "bhd,bhr->hdr": ("hdb", "hrb"),
    "bmk,bnk->mn": ("bmk", "bnk"),
}


def letters_of(expr):
    return expr.replace("->", ",").split(",")


def permuted(operand, letters, wanted):
    if isinstance(operand, (list, tuple)):
        return [permuted(x, letters, wanted) for x in operand]
    return operand.permute([letters.index(letter) for letter in wanted])


def einsum_operands(expr, sizes, device, recipe=None, packs=False):
    """Views of K-major matrices. They are BF16 without a recipe."""
    operands = []
    for letters, order, rows in zip(letters_of(expr), K_MAJOR[expr], recipe or (1, 1), strict=False):
        values, scales = integer_operand([sizes[letter] for letter in order], rows, "cpu")
        pair = [values.to(device), (packed(scales) if packs else scales).to(device)]
        operands.append(permuted(pair if recipe else pair[0].bfloat16(), order, letters))
    return operands


def einsum_reference(expr, a, b, d, c=None, recipe=(1, 128, 128), **options):
    if d.numel() == 0:
        return d
    (a_letters, b_letters, d_letters), (a_order, b_order) = letters_of(expr), K_MAJOR[expr]
    a, b = numbers(permuted(a, a_letters, a_order)), weights(permuted(b, b_letters, b_order), recipe)
    return result(torch.einsum(f"{a_order},{b_order}->{d_letters}", a, b), d, c)


def skip_head_mid_reference(a, b, d, head_splits, **options):
    if d.numel() == 0:
        return d
    (left, mid, right), columns = head_splits, torch.arange(len(b[0]))
    want = d.clone()
    want[:, columns + mid * ((columns + right) // (left + right))] = (numbers(a) @ weights(b, **options).T).to(d.dtype)
    return want


def einsum_entry(function, fp8):
    def make(draw):
        expr = draw.choice(list(K_MAJOR)[: 3 if fp8 else 4])
        (group, m, k), (_, n, _) = K_MAJOR[expr]
        sizes = {group: draw.size(3), m: draw.size(70), n: draw.size(18, 8), k: draw.size(600)}
        b_rows, packs = draw.choice([(128, False), (128, False), (1, False), (1, True)])
        options = {"recipe": [1, b_rows, 128]} if fp8 else {}
        a, b = einsum_operands(expr, sizes, "cpu", options.get("recipe"), packs)
        shape = [sizes[letter] for letter in letters_of(expr)[2]]
        c, d = torch.randint(-9, 10, (2, *shape)).to(torch.float32 if b_rows == 1 else torch.bfloat16)
        return {"expr": expr, "a": a, "b": b, "d": d, "c": draw.choice([None, SAME_AS_D, c]), **options}

    return Entry(function, make, einsum_reference, ("d",))


def make_heads(draw):
    left, mid, right = draw.choice([(128, 64, 128), (0, 8, 128), (128, 3, 128), (64, 16, 32), (3, 0, 5), (8, 1, 0)])
    heads, m, k = draw.size(3), draw.size(70), draw.choice([draw.size(300), draw.size(20, 16)])
    return {
        "a": list(integer_operand((m, k), 1, "cpu")),
        "b": list(integer_operand((heads * (left + right), k), 128, "cpu")),
        "d": torch.randint(-9, 10, (m, heads * (left + mid + right))).bfloat16(),
        "head_splits": [left, mid, right],
    }


ENTRIES = {
    "einsum": einsum_entry(deep_gemm.einsum, fp8=False),
    "fp8_einsum": einsum_entry(deep_gemm.fp8_einsum, fp8=True),
    "fp8_gemm_nt_skip_head_mid": Entry(
        deep_gemm.fp8_gemm_nt_skip_head_mid, make_heads, skip_head_mid_reference, ("d",)
    ),
}
