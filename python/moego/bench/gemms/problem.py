"""A GEMM that any build of DeepGEMM can be given, and its random operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch

import deep_gemm

Quantised = tuple[torch.Tensor, torch.Tensor]

MAX_ERROR = 4e-3
CHECKED_ROWS = 8


class Groups(NamedTuple):
    sizes: list[int]  # each group's tokens
    expected: int  # the mean that a caller would give as a hint


class Work(NamedTuple):
    moved_bytes: int  # the fewest that a call must read and write
    fp8_flops: int = 0
    bf16_flops: int = 0


@dataclass(frozen=True)
class Problem:
    multiply: Callable[[ModuleType, torch.Tensor], object]  # given a library, and `b` or a copy of it
    b: torch.Tensor  # without its scales
    got: torch.Tensor  # a part of the output, whose last rows are checked
    want: torch.Tensor  # those rows
    work: Work
    cublaslt: Callable[[torch.Tensor], object] | None = None
    has_peer: bool = True  # whether DeepGEMM's releases have this form on Hopper
    is_weight_gradient: bool = False  # which adds to its output, and whose `b` may well be in L2
    sms: int | None = None

    def check(self, library: ModuleType) -> None:
        self.got.zero_()  # some forms add to it
        self.multiply(library, self.b)
        self.compare(library)

    def compare(self, library: ModuleType) -> None:
        error = float((self.got[-CHECKED_ROWS:] - self.want).norm() / self.want.norm())
        if not error < MAX_ERROR:
            raise RuntimeError(f"{library.__name__}'s relative error is {error:.2g}, but must be under {MAX_ERROR}")


def last_rows_of_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a[-CHECKED_ROWS:].float() @ b.float().T


def bf16_operand(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def fp8_operand(device: str, shape: Sequence[int], scale_rows: int) -> Quantised:
    """Values that spread as quantised ones do, since zeros draw less power and run faster."""
    values = bf16_operand(device, *shape).mul_(100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = 0.5 + torch.rand(*shape[:-2], -(-shape[-2] // scale_rows), shape[-1] // 128, device=device)
    return values, deep_gemm.get_mn_major_tma_aligned_tensor(scales) if scale_rows == 1 else scales


def widen(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scales = scales.repeat_interleave(1 if len(scales) == len(values) else 128, 0)[: len(values)]
    return values.float() * scales.repeat_interleave(128, 1)


def output(device: str, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def fp8_work(rows: int, n: int, k: int, groups: int = 1) -> Work:
    return Work(moved_bytes=(rows + groups * n) * k + 2 * rows * n, fp8_flops=2 * rows * n * k)


def bf16_work(rows: int, n: int, k: int, groups: int = 1) -> Work:
    return Work(moved_bytes=2 * ((rows + groups * n) * k + rows * n), bf16_flops=2 * rows * n * k)
