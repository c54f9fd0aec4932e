"""What joins the GPUs: NVLink and RDMA adapters."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moego._runtime.checks import as_float
from moego._runtime.core import core

ADAPTERS = Path("/sys/class/infiniband")
CONNECTX_8 = "MT4131"
WITHOUT_NVLINK = ("PCIe", "no peer access")  # of topology.Link
QUERY_SECONDS = 30


def _links_of_this_gpu() -> tuple[str, dict[str, str]]:
    """The current GPU's UUID, and its link to each GPU that this process sees."""
    if not torch.cuda.is_available():
        return "", {}
    gpus = json.loads(core.Survey())["GPUs"]
    own = gpus[torch.cuda.current_device()]
    return own["UUID"], {gpu["UUID"]: link for gpu, link in zip(gpus, own["Links"], strict=True)}


def check_nvlink_connections(group: dist.ProcessGroup) -> None:
    """Raises on every rank if NVML says that two ranks' GPUs in one host have no NVLink between them."""
    sites: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(sites, _links_of_this_gpu(), group)
    for rank, (_, links) in enumerate(sites):
        for peer, (uuid, _) in enumerate(sites):
            if links.get(uuid) in WITHOUT_NVLINK:
                raise AssertionError(f"ranks {rank} and {peer} of group have {links[uuid]}, but must have NVLink")


def get_nvlink_gbs(factor: float = 0.9) -> float:
    """`factor` times the one-way GB/s of all the first GPU's NVLinks that are up, or 0 if it has none."""
    if not as_float("factor", factor) > 0:
        raise RuntimeError(f"factor is {factor}, but must be positive")
    if shutil.which("nvidia-smi") is None:
        return 0.0
    command = ["nvidia-smi", "nvlink", "-s", "-i", "0"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=QUERY_SECONDS).stdout
    return factor * sum(map(float, re.findall(r"Link \d+: ([\d.]+) GB/s", report)))


def _adapter(nic_name: str | None) -> Path:
    return ADAPTERS / (nic_name or os.environ.get("EP_NIC_NAME") or "mlx5_0")


def get_rdma_gbs(nic_name: str | None = None) -> float:
    """The GB/s of the adapter's fastest port, or 0 if there is no such adapter."""
    rates = (rate.read_text() for rate in _adapter(nic_name).glob("ports/*/rate"))  # such as "400 Gb/sec (4X NDR)"
    return max((float(rate.split()[0]) / 8 for rate in rates), default=0.0)


def check_fast_rdma_atomic_support(nic_name: str | None = None) -> bool:
    """Whether the adapter is a ConnectX-8."""
    model = _adapter(nic_name) / "hca_type"
    return model.is_file() and model.read_text().strip() == CONNECTX_8
