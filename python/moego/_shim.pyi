from collections.abc import Callable
from typing import Any

import torch

def start(
    core_path: str,
    tensor_type: type,
    exchange_api: object,  # DLPack's capsule
    tensor_fields: tuple[int, int, int, int, int, int],  # by which the shim knows a plain tensor
    resolve_tensor: Callable[[torch.Tensor], torch.Tensor | str | None],  # for every other tensor
    tracing_hints: tuple[Callable[[], object], ...],  # asked in each call that has a tensor
    refuse_tracing: Callable[[], None],  # called if a hint is true
    open_transports: set[object],  # while it has a member, each call that has a tensor releases the GIL
    raise_missing_ranks: Callable[[str], object],
    /,
) -> None: ...
def bind(entry: Callable[[int], int], /) -> Callable[..., Any]: ...
def lost_in_fork() -> bool: ...
