"""Where the ranks run: their versions, hosts, GPUs, links and settings."""

import json
import os
import platform
from dataclasses import dataclass
from typing import Any

import torch

import moego
from deep_ep.utils import _links
from moego._runtime.core import core
from moego.bench.cluster.sampling import gather

SETTING_PREFIXES = "NCCL_", "GLOO_", "MOEGO_"  # the rest of the environment may hold secrets

Description = dict[str, Any]


def _describe_gpu(gpus: list[dict[str, Any]], ordinal: int) -> Description:
    own = gpus[ordinal]
    return {
        "name": own["Name"],
        "uuid": own["UUID"],
        "nvlinks": own["NVLinks"],
        "nvlink_gbs": _links.get_nvlink_gbs(1),
        "links": {gpu["UUID"]: link for gpu, link in zip(gpus, own["Links"], strict=True)},
    }


def describe_this_rank(rank: int, device: torch.device) -> Description:
    survey, on_gpu = json.loads(core.Survey()), device.type == "cuda"
    return {
        "rank": rank,
        "host": platform.node(),
        "versions": {
            "moego": moego.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "driver": survey["Driver"]["Value"] or None,
            "cuda": survey["CUDA"]["Value"] or None,
            "nvrtc": survey["NVRTC"]["Value"] or None,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else None,
        },
        "gpu": _describe_gpu(survey["GPUs"], device.index) if on_gpu else None,
        "rdma_gbs": {path.name: _links.get_rdma_gbs(path.name) for path in sorted(_links.ADAPTERS.glob("*"))},
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith(SETTING_PREFIXES)},
    }


@dataclass(frozen=True)
class Cluster:
    ranks: list[Description]
    islands: list[int]  # each rank's

    @staticmethod
    def find(own: Description, device: torch.device) -> "Cluster":
        """Collective. It finds the islands as a buffer does, so that the report has them even if no buffer builds."""
        ranks, sites = gather(own), gather(core.Locate(device.index if device.type == "cuda" else -1, False))
        on_cpu = [rank["rank"] for rank in ranks if rank["gpu"] is None]
        if 0 < len(on_cpu) < len(ranks):
            raise RuntimeError(f"ranks {on_cpu} see no GPU, but all ranks must see one, or none")
        return Cluster(ranks, gather(core.FindDomain(own["rank"], f"[{','.join(sites)}]")[2]))

    def _gpu_ranks(self) -> list[Description]:
        return [rank for rank in self.ranks if rank["gpu"]]

    def shares_gpus(self) -> bool:
        return len({rank["gpu"]["uuid"] for rank in self._gpu_ranks()}) < len(self._gpu_ranks())

    def nccl_refuses(self) -> bool:
        """It refuses two ranks on one GPU, unless it takes them to be on different hosts."""
        places = {(rank["gpu"]["uuid"], rank["settings"].get("NCCL_HOSTID")) for rank in self._gpu_ranks()}
        return len(places) < len(self._gpu_ranks())

    def members(self) -> list[list[int]]:
        return [[rank for rank, own in enumerate(self.islands) if own == island] for island in sorted({*self.islands})]

    def gpu_links(self) -> list[str]:
        """The kinds of link between the GPUs of an island. A rank knows only of the GPUs that it sees."""
        kinds = {
            rank["gpu"]["links"].get(peer["gpu"]["uuid"], "unknown")
            for rank in self._gpu_ranks()
            for peer in self._gpu_ranks()
            if rank is not peer and self.islands[rank["rank"]] == self.islands[peer["rank"]]
        }
        return sorted(kinds)

    def rated_gbs(self) -> dict[str, float | None]:
        """The slowest rank's NVLinks, and the slowest rank's fastest RDMA adapter; None if unknown, or not in use."""
        inside = between = 0.0
        if self._gpu_ranks() and not self.shares_gpus():
            if self.gpu_links() and not set(self.gpu_links()) & set(_links.WITHOUT_NVLINK):
                inside = min(rank["gpu"]["nvlink_gbs"] for rank in self.ranks)
            if len({rank["host"] for rank in self.ranks}) > 1:
                between = min(max(rank["rdma_gbs"].values(), default=0.0) for rank in self.ranks)
        return {"inside": inside or None, "between": between or None}
