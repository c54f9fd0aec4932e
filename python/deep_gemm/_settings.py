"""Reading and changing the process-wide settings."""

from collections.abc import Sequence

import torch

from moego._runtime.checks import as_flag, as_int
from moego._runtime.settings import settings

HOPPER_SMS = 132


def checked(name: str, value: int, low: int, high: int) -> int:
    if not low <= as_int(name, value) <= high:
        raise RuntimeError(f"{name} is {value}, but must be from {low} to {high}")
    return int(value)


def _device_sms() -> int:
    """Without a GPU the answer is Hopper's, so that code which shares out SMs runs unchanged."""
    if not torch.cuda.is_available():
        return HOPPER_SMS
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def set_num_sms(num_sms: int) -> None:
    """Limits the SMs that later GEMMs in this process use to `num_sms`, at most the GPU's count. 0 lifts the limit."""
    settings.num_sms = 0 if as_int("num_sms", num_sms) == 0 else checked("num_sms", num_sms, 0, _device_sms())


def get_num_sms() -> int:
    """Returns the limit from `set_num_sms`, or else the current GPU's number of SMs (132 if there is no GPU)."""
    return settings.num_sms or _device_sms()


def set_tc_util(tc_util: int) -> None:
    """Records a tensor-core utilisation in percent, from 0 to 100, where 0 means 100. No kernel reads it."""
    settings.tc_util = checked("tc_util", tc_util, 0, 100) or 100


def get_tc_util() -> int:
    """Returns the percentage that `set_tc_util` recorded, which is 100 at first."""
    return settings.tc_util


def set_pdl(enable_pdl: bool) -> None:
    """Turns programmatic dependent launch (PDL) on or off for this process.

    With PDL, on Hopper and later GPUs, a GEMM overlaps its set-up with the previous kernel. That is safe after any
    kernel, so PDL is on until `set_pdl(False)` is called.
    """
    settings.pdl = as_flag("enable_pdl", enable_pdl)


def get_pdl() -> bool:
    """Returns what `set_pdl` was last given. Before any such call it returns False, although PDL is then on."""
    return bool(settings.pdl)


def set_compile_mode(mode: int) -> None:
    """In mode 1 a GEMM checks its arguments and prepares its kernel, but computes nothing. Mode 0 is the usual one."""
    settings.compile_mode = checked("the compile mode", mode, 0, 1)


def get_compile_mode() -> int:
    """Returns the mode from `set_compile_mode`: 0, the default, if GEMMs compute, or 1 if they only prepare kernels."""
    return settings.compile_mode


def set_ignore_compile_dims(ignore: bool) -> None:
    """Has no effect: no size is ever compiled into a kernel."""
    as_flag("ignore", ignore)


def use_deterministic_algorithms(flag: bool) -> None:
    """Only records the flag. Whatever it is, a row has the same bits in any batch and in any run."""
    settings.deterministic = as_flag("flag", flag)


def get_deterministic_algorithms() -> bool:
    """What `use_deterministic_algorithms` was last given; False at first."""
    return settings.deterministic


def shutdown() -> None:
    """Has no effect: GEMMs hold no stream or workspace between calls, and graphs may still need the loaded kernels."""


def set_block_size_multiple_of(multiple: int | Sequence[int]) -> None:
    """Restricts Hopper's GEMM kernel to tiles whose sides are given multiples, if there are any. It affects only speed.

    Args:
        multiple: A positive int for both sides of a tile, or a pair for its rows and its columns. It is 1 at first.
    """
    pair = multiple if isinstance(multiple, Sequence) else (multiple, multiple)
    if len(pair) != 2:
        raise TypeError(f"the block size multiple is {multiple!r}, but must be an int or a pair of ints")
    settings.row_multiple, settings.column_multiple = (checked("a block size multiple", x, 1, 1 << 30) for x in pair)
