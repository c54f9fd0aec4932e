"""DeepGEMM can place weights on either die of a Blackwell GPU. moego treats a GPU's memory as one domain."""

import torch

from moego._runtime.checks import check_tensor

__all__ = ["get_num_locality_domains", "is_localization_available", "is_localized"]


def get_num_locality_domains() -> int:
    """Always 1, which tells an engine to leave its weights where they are."""
    return 1


def is_localization_available() -> bool:
    """Always returns False: moego cannot place a tensor on one die of a GPU."""
    return False


def is_localized(t: torch.Tensor) -> bool:
    """Returns False for any tensor `t`: moego never places a tensor on one die of a GPU."""
    check_tensor("t", t)
    return False
