"""The `cublaslt_gemm_*` names. They stand for NVIDIA's library, so they alone compute through PyTorch's calls to it."""

import contextlib
from collections.abc import Iterator

import torch

from moego._runtime.checks import check_tensor

E4M3 = torch.float8_e4m3fn
FP8_MULTIPLE = 16  # of cuBLASLt's sizes and addresses
FIRST_FP8_CAPABILITY = (8, 9)
MAX_SIZE = 2**31 - 1  # cuBLAS counts in 32 bits


def _check_matrix(name: str, x: torch.Tensor, a: torch.Tensor, *dtypes: torch.dtype) -> None:
    check_tensor(name, x)
    if x.device != a.device:
        raise RuntimeError(f"{name} is on {x.device}, but must be on {a.device} like a")
    if x.dtype not in dtypes:
        raise RuntimeError(f"{name} has dtype {x.dtype}, but must have dtype {' or '.join(map(str, dtypes))}")
    if x.dim() != 2:
        raise RuntimeError(f"{name} has shape {list(x.shape)}, but must be 2-dimensional")


def _check_result(name: str, x: torch.Tensor, m: int, n: int) -> None:
    if x.shape != (m, n):
        raise RuntimeError(f"{name} has shape {list(x.shape)}, but must have shape {[m, n]}")
    if m > 0 and n > 1 and x.stride(1) != 1:
        raise RuntimeError(f"{name} has strides {list(x.stride())}, but its last stride must be 1")


def _checked_operands(
    layout: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of `a` as `[M, K]` and of `b` as `[N, K]`."""
    _check_matrix("a", a, a, torch.bfloat16, E4M3)
    _check_matrix("b", b, a, a.dtype)
    _check_matrix("d", d, a, torch.bfloat16, torch.float32)
    left, right = a if layout[0] == "n" else a.T, b if layout[1] == "t" else b.T
    (m, k), n = left.shape, right.shape[0]
    if right.shape[1] != k:
        raise RuntimeError(
            f"a has shape {list(a.shape)} and b has shape {list(b.shape)}, but in the {layout} layout they must "
            f"agree in K, which is {k} and {right.shape[1]}"
        )
    if max(m, n, k) > MAX_SIZE:
        raise RuntimeError(f"a and b have M, N and K of {m}, {n} and {k}, but each must be at most {MAX_SIZE}")
    _check_result("d", d, m, n)
    if m > 1 and d.stride(0) < n:
        raise RuntimeError(f"d has shape {[m, n]} and strides {list(d.stride())}, but its elements must not overlap")
    if c is not None:
        _check_matrix("c", c, a, d.dtype)
        _check_result("c", c, m, n)
        if m > 1 and n > 0 and c.data_ptr() == d.data_ptr() and c.stride(0) != d.stride(0):
            raise RuntimeError(f"c has strides {list(c.stride())} at d's address, but must have d's {list(d.stride())}")
    return left, right


@contextlib.contextmanager
def _sums_in_fp32() -> Iterator[None]:
    """By default PyTorch lets cuBLAS add the parts of a split K in BF16."""
    options = torch.backends.cuda.matmul
    if not options.allow_bf16_reduced_precision_reduction:
        yield
        return
    options.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        options.allow_bf16_reduced_precision_reduction = True


def _is_packed(x: torch.Tensor) -> bool:
    return x.stride() == (x.shape[1], 1) and x.data_ptr() % FP8_MULTIPLE == 0


def _may_overlap(x: torch.Tensor, d: torch.Tensor) -> bool:
    return x.untyped_storage().data_ptr() == d.untyped_storage().data_ptr()


def _packed(x: torch.Tensor) -> torch.Tensor:
    return x if _is_packed(x) else x.new_empty(x.shape).copy_(x)


def _fits_fp8_kernels(b: torch.Tensor) -> bool:
    aligned = b.dtype == E4M3 and all(size % FP8_MULTIPLE == 0 for size in b.shape)
    return aligned and torch.cuda.get_device_capability(b.device) >= FIRST_FP8_CAPABILITY


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Widening E4M3 or BF16 is exact, so every route sums the same products."""
    if not a.is_cuda:
        out.copy_(torch.mm(a.float(), b.float().T, out=out.new_empty(out.shape, dtype=torch.float32)))
    elif _fits_fp8_kernels(b):
        one = a.new_ones((), dtype=torch.float32)
        torch._scaled_mm(_packed(a), _packed(b).T, one, one, out_dtype=out.dtype, out=out)
    elif out.dtype == torch.float32:
        torch.mm(a.bfloat16(), b.bfloat16().T, out_dtype=torch.float32, out=out)
    else:
        with _sums_in_fp32():
            torch.mm(a.bfloat16(), b.bfloat16().T, out=out)
    return out


@torch.no_grad()
def _gemm(layout: str, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None) -> None:
    a, b = _checked_operands(layout, a, b, d, c)
    if c is not None and c.data_ptr() != d.data_ptr() and _may_overlap(c, d):
        c = c.clone()
    if a.shape[1] == 0 and c is not None:
        d.copy_(c)
    elif a.shape[1] == 0 or d.numel() == 0:
        d.zero_()
    elif c is not None:
        torch.add(c, _multiply(a, b, d.new_empty(d.shape)), out=d)
    elif _is_packed(d) and not (_may_overlap(a, d) or _may_overlap(b, d)):
        _multiply(a, b, d)
    else:
        d.copy_(_multiply(a, b, d.new_empty(d.shape)))


def cublaslt_gemm_nt(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
    """Writes `c + a @ b.T` to `d` in place, through PyTorch, which calls NVIDIA's library on a GPU.

    Args:
        a: bfloat16, or float8_e4m3fn with no scales, `[M, K]` with any strides.
        b: `[N, K]` with the dtype of `a` and any strides.
        d: The output, bfloat16 or float32 `[M, N]`, with a last stride of 1.
        c: An optional addend with the dtype and shape of `d`, and a last stride of 1. It may be `d` itself.
    """
    _gemm("nt", a, b, d, c)


def cublaslt_gemm_nn(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
    """Writes `c + a @ b` to `d`, for `a` `[M, K]` and `b` `[K, N]`. The rest is as in `cublaslt_gemm_nt`."""
    _gemm("nn", a, b, d, c)


def cublaslt_gemm_tn(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
    """Writes `c + a.T @ b` to `d`, for `a` `[K, M]` and `b` `[K, N]`. The rest is as in `cublaslt_gemm_nt`."""
    _gemm("tn", a, b, d, c)


def cublaslt_gemm_tt(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None = None) -> None:
    """Writes `c + a.T @ b.T` to `d`, for `a` `[K, M]` and `b` `[N, K]`. The rest is as in `cublaslt_gemm_nt`."""
    _gemm("tt", a, b, d, c)
