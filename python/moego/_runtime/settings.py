"""Process-wide settings. They live here, not in Go, because servers set and read them before they fork."""

from dataclasses import dataclass


@dataclass(slots=True)
class Settings:
    num_sms: int = 0  # all
    tc_util: int = 100
    pdl: bool | None = None  # until the user decides, dependent launch is used
    row_multiple: int = 1
    column_multiple: int = 1
    mk_alignment: int = 128
    compile_mode: int = 0
    deterministic: bool = False  # only read back: the kernels are deterministic either way


settings = Settings()


def layer_options() -> tuple[int, int, int, None, bool]:
    """A `moe.Options`: the settings that a layer follows, which cannot change its result, and the current stream."""
    return settings.num_sms, settings.row_multiple, settings.column_multiple, None, settings.pdl is not False
