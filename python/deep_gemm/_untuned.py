"""Warns once that a GEMM runs on Blackwell, where an engine's own DeepGEMM is the better choice."""

import warnings

import torch

BLACKWELL_MAJOR = 10

_settled = False  # the warning has been given, or no GPU could need it


def warn_if_untuned(d: object) -> None:
    global _settled
    if _settled or not (isinstance(d, torch.Tensor) and d.is_cuda):
        return
    major, minor = torch.cuda.get_device_capability(d.device)
    if major < BLACKWELL_MAJOR:
        majors = (torch.cuda.get_device_capability(gpu)[0] for gpu in range(torch.cuda.device_count()))
        _settled = all(other < BLACKWELL_MAJOR for other in majors)
        return
    _settled = True
    warnings.warn(
        f"moego's GEMMs are not tuned for this GPU (SM{major}{minor}), and may be much slower than DeepGEMM's. Set "
        "MOEGO_DEEP_GEMM=0 to let an engine use its own DeepGEMM; deep_ep and the rest of moego keep working.",
        RuntimeWarning,
        stacklevel=2,
    )
