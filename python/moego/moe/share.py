"""One rank's part of a layer's experts, as torch.distributed sees it."""

import importlib
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from deep_ep import Buffer

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(value: object) -> TypeGuard["DTensor"]:
    """Importing DTensor takes a second, and without the import there can be none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Share:
    """Rank `rank` of `ranks` has that part of the experts, in order."""

    def __init__(self, group: dist.ProcessGroup | Buffer) -> None:
        self.group: dist.ProcessGroup | None
        if isinstance(group, Buffer):
            self.rank, self.ranks, self._device_type = group.rank, group.group_size, group._live().device.type
            self.group = group.group if isinstance(group.group, dist.ProcessGroup) else None
        else:
            self.rank, self.ranks, self.group = group.rank(), group.size(), group
            self._device_type = "cuda" if torch.cuda.is_available() else "cpu"  # for the state of weights on meta
        if self.ranks > 1 and dist.is_initialized():
            importlib.import_module("moego.moe.dtensor")  # or torch.load would refuse a saved copy of a state's tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "Share":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MoELayer with a group cannot be pickled, since its group cannot: save its state_dict()")

    def check_sharded(self, name: str, whole: "DTensor", *, allows_fsdp: bool = False) -> None:
        """Raises unless this rank has its own experts of `whole`. FSDP puts mesh dimensions before that of those."""
        from torch.distributed.tensor import Shard

        mesh, placements = whole.device_mesh, whole.placements
        if (placements[-1:] if allows_fsdp else placements) != (Shard(0),):
            raise RuntimeError(f"{name} has placements {placements}, but must have (Shard(0),), on a 1-D mesh")
        place = (mesh.get_coordinate() or [None])[-1]
        if (place, mesh.shape[-1]) != (self.rank, self.ranks):
            raise RuntimeError(
                f"{name} gives this rank part {place} of {mesh.shape[-1]} of the experts, but must give it part "
                f"{self.rank} of {self.ranks}, its place in the group"
            )
        if len(whole) % self.ranks:
            raise RuntimeError(f"{name} has {len(whole)} experts, but must have a multiple of {self.ranks}, the ranks")

    def is_one_part_each(self, weights: object) -> TypeGuard["DTensor"]:
        """Whether a layer's own weights are a DTensor with a part for each rank. One that FSDP has split is not."""
        return is_distributed(weights) and len(weights.placements) == 1 and weights.device_mesh.size() == self.ranks

    def to_local(self, weights: Any) -> Any:
        """This rank's part of a layer's own weights, with gradients."""
        if not self.is_one_part_each(weights):
            return weights
        if self.ranks > 1 and not torch.compiler.is_compiling():  # functional_call puts weights in place unchecked
            self.check_sharded("a tensor of the routed experts", weights)
        return weights.to_local()

    def to_global(self, part: torch.Tensor) -> torch.Tensor:
        """A DTensor on the same memory. A checkpoint takes plain tensors for copies, and keeps only one rank's."""
        if self.ranks == 1 or not dist.is_initialized() or is_distributed(part):
            return part
        from moego.moe.dtensor import sharded_by_expert

        device_type = self._device_type if part.is_meta else part.device.type
        if self.group is not None:
            mesh = DeviceMesh.from_group(self.group, device_type)
        else:  # a checkpoint asks a mesh only for this rank's place in it
            mesh = DeviceMesh(device_type, list(range(self.ranks)), _init_backend=False, _rank=self.rank)
        return sharded_by_expert(part, mesh)

    def differs_within(self, global_ranks: Iterable[int]) -> bool:
        """Whether some of these ranks, which include this one, may have other experts."""
        others = set(global_ranks) - {dist.get_rank()}
        return bool(others if self.group is None else others.intersection(dist.get_process_group_ranks(self.group)))


def local_share(key: str, whole: "DTensor", count: int, share: Share | None) -> torch.Tensor:
    """This rank's `count` experts, from a DTensor of all the ranks' experts; or raises a ValueError."""
    from torch.distributed.tensor import Replicate, Shard

    rank, ranks = (share.rank, share.ranks) if share else (0, 1)
    if whole.shape[:1] != (ranks * count,):
        raise ValueError(
            f"size mismatch for {key}: it is a DTensor of shape {list(whole.shape)}, "
            f"but must have all {ranks * count} experts"
        )
    if not all(placement in (Shard(0), Replicate()) for placement in whole.placements):
        raise ValueError(f"{key} has placements {whole.placements}, but must be sharded by expert or replicated")
    if (coordinate := whole.device_mesh.get_coordinate()) is None:
        raise ValueError(f"{key} is on {whole.device_mesh}, but its mesh must include this rank")
    index, parts = 0, 1
    for placement, place, size in zip(whole.placements, coordinate, whole.device_mesh.shape, strict=True):
        if placement.is_shard():
            index, parts = index * size + place, parts * size
    if (index, parts) == (rank, ranks):
        return whole.to_local()
    if parts == 1:
        return whole.to_local().chunk(ranks)[rank].clone()
    raise ValueError(
        f"{key} gives this rank part {index} of {parts} of the experts, but the layer has part {rank} of {ranks}: "
        "load its full_tensor()"
    )
