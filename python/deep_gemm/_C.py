"""The one function that DeepGEMM has only in its native module."""


def get_token_alignment_for_mega_moe() -> int:
    """The multiple that a Mega MoE buffer's capacity is rounded up to."""
    return 384  # the twin of moe.megaTokenUnit, since a query must not start Go before a fork
