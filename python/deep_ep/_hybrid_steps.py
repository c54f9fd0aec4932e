"""The local steps that `HybridEPBuffer` puts around the exchange, and the handle that joins its calls."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from deep_ep._handles import EPHandle
from moego._runtime.constants import HYBRID_COUNT_BITS, HYBRID_TOO_MANY_EXPERTS, MAX_TOP_K
from moego._runtime.outputs import Descriptions, Outputs, allocate

HANDLE_ENTRIES = 11


def run_step(entry: Callable[..., Descriptions], device: torch.device, *inputs: object) -> Outputs:
    """Has the core check the inputs and describe the outputs, and then fill those in."""
    outputs = allocate(entry(*inputs), device)
    entry(*inputs, *outputs.values())
    return outputs


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What later calls need of a dispatch. It is the first entry of its handle."""

    routing: EPHandle  # with `do_expand` unless the caller has fixed the number of rows
    tokens: int
    rows: int
    counts: torch.Tensor

    def handle(self, overflow: torch.Tensor) -> tuple[Any, ...]:
        return self, *[None] * (HANDLE_ENTRIES - 2), overflow

    @staticmethod
    def of(handle: object) -> "Dispatched":
        if not (isinstance(handle, (tuple, list)) and handle and isinstance(handle[0], Dispatched)):
            rule = "but must be the whole tuple that dispatch_with_permute returned"
            raise TypeError(f"handle has type {type(handle).__name__}, {rule}")
        return handle[0]


def check_same(name: str, given: int | None, actual: int, source: str) -> None:
    if given is not None and given != actual:
        raise RuntimeError(f"{name} is {int(given)}, but must be None or {actual}, as in {source}")


@contextlib.contextmanager
def explaining_faults() -> Iterator[None]:
    """The exchange sees a token with too many experts as an id out of range, which pkg/hybrid has encoded."""
    try:
        yield
    except RuntimeError as error:
        text, limit = str(error), f"at most {MAX_TOP_K} experts for a token"
        own = re.search(r"topk_idx holds (\d+),.*", text)
        if own and int(own[1]) // HYBRID_TOO_MANY_EXPERTS == 1:
            token, experts = divmod(int(own[1]) - HYBRID_TOO_MANY_EXPERTS, 1 << HYBRID_COUNT_BITS)
            cause = f"routing_map[{token}] has {experts} experts, but the exchange takes {limit}"
            error.args = (text.replace(own[0], cause),)
        elif peer := re.search(r"topk_idx on rank (\d+) holds an expert id out of range.*", text):
            cause = f"the routing on rank {peer[1]} is not valid: it must have ids in range, and {limit}"
            error.args = (text.replace(peer[0], cause),)
        raise
