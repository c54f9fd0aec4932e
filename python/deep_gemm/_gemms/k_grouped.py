"""GEMMs grouped along K, for experts' weight gradients: `d[g] = c[g] + A_g.T @ B_g`.

`ks_cpu` lists the groups' K, each a multiple of 128, and `grouped_layout` holds the same on the device. `ks` and
`ks_tensor` are other names for them.
"""

import json
from collections.abc import Sequence

import torch

from deep_gemm._gemms.options import as_k_sizes, begin_gemm, is_known_compact
from moego._runtime.checks import as_flag
from moego._runtime.constants import K_GROUPED, K_GROUPED_PSUM, KNOWN_COMPACT, PACKED_K_GROUPED
from moego._runtime.gemm import TRANSPOSE_A, TRANSPOSE_B, Quantised, Recipe, bf16_operands, fp8_operands, run

__all__ = [
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
]

KSizes = Sequence[int] | None
Layout = torch.Tensor | None


def along_k(
    form: int, ks_cpu: KSizes, grouped_layout: Layout, ks: KSizes = None, ks_tensor: Layout = None
) -> tuple[int, Layout, int, str]:
    """The `form`, `layout`, `expected_m` and `k_sizes` of `run`."""
    if (ks is not None and ks_cpu is not None) or (ks_tensor is not None and grouped_layout is not None):
        raise TypeError(
            "ks and ks_tensor are older names of ks_cpu and grouped_layout, so a call takes one of each pair"
        )
    text = json.dumps(as_k_sizes(ks if ks_cpu is None else ks_cpu))
    return form, ks_tensor if grouped_layout is None else grouped_layout, 0, text


def k_grouped_fp8_gemm_tn_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    ks_cpu: KSizes = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    epilogue: None = None,
    *,
    ks: KSizes = None,
    ks_tensor: Layout = None,
) -> None:
    """Writes `c[g] + A_g.T @ B_g` to `d[g]` in place, where `A_g` and `B_g` are group `g`'s rows of `a` and `b`.

    This is the K-grouped GEMM for experts' weight gradients. Below, `S` is `sum(ks_cpu)`. `N` must be a multiple of 8,
    or of 4 if `d` is float32.

    Args:
        a: A pair of float8_e4m3fn values `[S, M]` and float32 scales `[S/gran_k, M]`, as from
            `per_channel_cast_to_fp8`. The scales of both operands may instead be int32, from
            `get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor`.
        b: The same kind of pair, with `N` in place of `M`.
        d: The output, contiguous bfloat16 or float32 `[G, M, N]`.
        ks_cpu: A list of each group's size along K, each a multiple of 128 (0 is allowed). It is required, except in
            the psum layout, where it is None or the sizes rounded up to the alignment.
        grouped_layout: Required, contiguous int32 `[G]` on the device of `a`, with the same sizes as `ks_cpu`.
        c: An optional addend with the dtype and shape of `d`. It may be `d`, but must not otherwise overlap it.
        recipe: `(1, 1, gran_k)`, where `gran_k`, 128 or 32, is the number of values in a column that share a scale.
        compiled_dims: Has no effect.
        use_psum_layout: If true, `grouped_layout` holds each group's end row (exclusive), and groups may have any size.
            Each starts at the previous end rounded up to `get_mk_alignment_for_contiguous_layout()`, which must be a
            multiple of 128. The values in the padding must be zeros. The scales have no padding: a group of size `k`
            owns their next `ceil(k/gran_k)` rows.
        use_padded_sf_layout: Must be None or False, since scales that cover the padding are not supported. With None,
            spare rows of scales are an error if they could be such padding. False says that they are all at the end.
        epilogue: Must be None.
        ks, ks_tensor: Other names for `ks_cpu` and `grouped_layout`.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    form = K_GROUPED_PSUM if as_flag("use_psum_layout", use_psum_layout) else K_GROUPED
    flags = TRANSPOSE_A | TRANSPOSE_B | (KNOWN_COMPACT if is_known_compact(use_padded_sf_layout) else 0)
    run(fp8_operands(flags, a, b, recipe), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))


def k_grouped_fp8_gemm_nt_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    ks_cpu: KSizes = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    epilogue: None = None,
    *,
    ks: KSizes = None,
    ks_tensor: Layout = None,
) -> None:
    """Writes `c[g] + A_g @ B_g.T` to `d[g]` in place, where `A_g` is `[M, ks_cpu[g]]` and `B_g` is `[N, ks_cpu[g]]`.

    Below, `S` is `sum(ks_cpu)`. The arguments that are not listed are as in `k_grouped_fp8_gemm_tn_contiguous`.

    Args:
        a: A pair `(values, scales)`. The values are contiguous float8_e4m3fn with `M * S` elements: each `A_g`
            flattened, one after another. The scales are float32 `[M, S/128]`, with the groups' columns side by side.
        b: The same kind of pair, with `N` in place of `M`.
        d: The output, contiguous bfloat16 or float32 `[G, M, N]`.
        ks_cpu: Required, a list of each group's size along K, each a multiple of 128. A CUDA graph keeps the sizes
            that it was captured with.
        grouped_layout: None, or contiguous int32 `[G]` on the device of `a`. Its values are not read.
        recipe: The block sizes of the scales. The shapes above are for the default, and `gran_k` must be 128.
        use_psum_layout: Must be False.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    is_known_compact(use_padded_sf_layout)
    if as_flag("use_psum_layout", use_psum_layout):
        raise RuntimeError("use_psum_layout is True, but only the tn forms have that layout")
    run(fp8_operands(0, a, b, recipe), c, d, *along_k(PACKED_K_GROUPED, ks_cpu, grouped_layout, ks, ks_tensor))


def k_grouped_bf16_gemm_tn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    ks_cpu: KSizes = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: None = None,
    *,
    ks: KSizes = None,
    ks_tensor: Layout = None,
) -> None:
    """Writes `c[g] + A_g.T @ B_g` to `d[g]` in place, where `A_g` and `B_g` are group `g`'s rows of `a` and `b`.

    `a` is bfloat16 `[sum(ks_cpu), M]` and `b` is bfloat16 `[sum(ks_cpu), N]`, with no scales. The other arguments are
    as in `k_grouped_fp8_gemm_tn_contiguous`, so each size in `ks_cpu` is a multiple of 128 here too.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    form = K_GROUPED_PSUM if as_flag("use_psum_layout", use_psum_layout) else K_GROUPED
    run(bf16_operands(TRANSPOSE_A | TRANSPOSE_B, a, b), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))
