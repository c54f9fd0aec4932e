"""Checks the options that Go never sees as given. A wrong type is usually another argument that has moved."""

from collections.abc import Sequence

from deep_gemm._untuned import warn_if_untuned
from moego._runtime.checks import as_flag, as_int


def begin_gemm(d: object, compiled_dims: str = "", disable_ue8m0_cast: bool = False, epilogue: None = None) -> None:
    """Every public GEMM starts here."""
    if not isinstance(compiled_dims, str):
        raise TypeError(f"compiled_dims has type {type(compiled_dims).__name__}, but must be of type str")
    if disable_ue8m0_cast is not False and disable_ue8m0_cast is not True:  # spares the usual case a call
        as_flag("disable_ue8m0_cast", disable_ue8m0_cast)
    if epilogue is not None:
        raise TypeError(f"epilogue has type {type(epilogue).__name__}, but must be None: moego has no epilogues")
    warn_if_untuned(d)


def as_flag_or_epilogue(name: str, value: bool | None) -> bool:
    """For a flag of SGLang's DeepGEMM in the place where the other forks take `epilogue`, which may only be None."""
    return value is not None and as_flag(name, value)


def as_k_sizes(ks_cpu: Sequence[int] | None) -> list[int]:
    try:
        return [] if ks_cpu is None else [k if type(k) is int else as_int("an entry", k) for k in ks_cpu]
    except TypeError:
        raise TypeError(f"ks_cpu is {ks_cpu!r}, but must be a list of ints") from None


def is_known_compact(use_padded_sf_layout: bool | None) -> bool:
    """Some forks give a group along K scales for its padding too, and have no flag to say so. So None is not False."""
    if use_padded_sf_layout is None:
        return False
    if as_flag("use_padded_sf_layout", use_padded_sf_layout):
        raise RuntimeError("use_padded_sf_layout is True, but must be False: a group's scales cannot cover its padding")
    return True
