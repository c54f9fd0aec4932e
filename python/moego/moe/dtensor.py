"""The DTensor in a layer's state. It has a module of its own because importing DTensor takes a second."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


class _ExpertsTensor(DTensor):
    """`torch.save` writes this rank's part as a plain tensor, which loads anywhere, with no process group."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_local().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """An ordinary DTensor, since an asynchronous checkpoint may pickle its copy to another process."""
        return self.clone()


def sharded_by_expert(part: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    whole = DTensor.from_local(part, mesh, [Shard(0)])
    whole.__class__ = _ExpertsTensor
    return whole
