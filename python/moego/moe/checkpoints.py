"""Guards a layer's state from `torch.distributed.checkpoint`, whose load casts in place and can pass over scales."""

import functools
import sys
from typing import Any

import torch

from moego.moe.formats import FP8
from moego.moe.loading import MATRICES


def guard_loads() -> None:
    """Only in a program that has imported the package, since that takes seconds."""
    if "torch.distributed.checkpoint" in sys.modules:
        _wrap_planner()


@functools.cache
def _wrap_planner() -> None:
    """Only the planner sees both the checkpoint's dtypes and the state's, and it has no hooks."""
    from torch.distributed.checkpoint import default_planner

    plan = default_planner.create_default_local_load_plan

    @functools.wraps(plan)
    def checked_plan(state_dict: dict[str, Any], metadata: Any, *arguments: Any, **named: Any) -> Any:
        for key, value in state_dict.items():
            if str(key).rpartition(".")[2] in MATRICES and isinstance(value, torch.Tensor):
                _check_scales(key, state_dict, metadata.state_dict_metadata)
        return plan(state_dict, metadata, *arguments, **named)

    default_planner.create_default_local_load_plan = checked_plan


def _check_scales(key: str, state: dict[str, Any], saved: dict[str, Any]) -> None:
    """It goes by the keys, so that it holds for a copy of a state too. MXFP4 has other shapes, which PyTorch checks."""
    scales, dtype = f"{key}_scales", state[key].dtype
    saved_dtype = getattr(getattr(saved.get(key), "properties", None), "dtype", None)
    if saved_dtype == FP8.dtype != dtype and scales in saved and scales not in state:
        raise ValueError(
            f"the checkpoint has {key} as {FP8.dtype} with {scales}, but the state has it as {dtype} with no scales: "
            "to load FP8 weights, build the MoELayer with quantize=True"
        )
    if dtype == FP8.dtype and scales in state and (key in saved) != (scales in saved):
        raise ValueError(
            f"the checkpoint has only one of {key} and {scales}, but an FP8 state must load both: "
            "load BF16 weights into a BF16 MoELayer, and give its state to the FP8 one's load_state_dict"
        )
