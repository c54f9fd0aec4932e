"""The one function that DeepGEMM has only in its native module."""

from moego._runtime.constants import MEGA_TOKEN_UNIT


def get_token_alignment_for_mega_moe() -> int:
    """The multiple that a Mega MoE buffer's capacity is rounded up to."""
    return MEGA_TOKEN_UNIT
