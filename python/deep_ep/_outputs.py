"""The sizes of a low-latency dispatch's outputs."""

import operator
from typing import Any, NamedTuple

import torch

from moego._runtime.core import core
from moego._runtime.outputs import empty_nvfp4

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, its strides and the type
Flags = tuple[bool, ...]  # in the order of FORMAT_FLAGS

FORMAT_FLAGS = "use_fp8", "round_scale", "use_ue8m0", "use_nvfp4", "use_ue8m0_for_sf"


class Outputs(NamedTuple):
    values: Layout
    scales: Layout | None
    counts: Layout
    record: Layout
    sizes: tuple[int, int, int, int, int]  # a LowLatencyHandle's
    key: object  # all that the others depend on


def plan_outputs(buffer_id: int, inputs: tuple[Any, ...], flags: Flags, last: Outputs | None) -> Outputs:
    """`inputs` are in the core's order, which starts with `x`, `topk_idx`, the capacity and the number of experts.

    A model's layers all dispatch alike, so the last plan mostly fits. The dispatch itself checks every input again.
    """
    try:
        if last and last.key == (inputs[0].shape, inputs[1].shape, inputs[2], inputs[3], flags):
            return last
    except (AttributeError, RuntimeError, TypeError, ValueError):
        pass  # an argument has the wrong type, which the core will name

    tokens, topk, experts, rows, hidden, words, pitch, record_words = core.FastPlanDispatch(buffer_id, *inputs)
    capacity, all_experts = operator.index(inputs[2]), operator.index(inputs[3])
    use_fp8, _, use_ue8m0, use_nvfp4, use_ue8m0_for_sf = flags
    values: Layout = (
        (experts, rows, hidden),
        (rows * hidden, hidden, 1),
        torch.float8_e4m3fn if use_fp8 else torch.bfloat16,
    )
    scales: Layout | None = None
    if use_nvfp4:
        pair = empty_nvfp4(experts, rows, hidden, use_ue8m0_for_sf, torch.device("meta"))
        values, scales = ((tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in pair)
    elif use_fp8:
        scales = (experts, rows, words), (words * pitch, 1, pitch), torch.int32 if use_ue8m0 else torch.float32
    counts, record = ((experts,), (1,), torch.int32), ((record_words,), (1,), torch.int32)
    key = (tokens, hidden), (tokens, topk), capacity, all_experts, flags
    return Outputs(values, scales, counts, record, (capacity, hidden, all_experts, tokens, topk), key)
