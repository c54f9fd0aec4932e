"""How a group's ranks fall into sets that can map each other's memory."""

import weakref

import torch.distributed as dist

from moego._runtime.checks import as_flag
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import locate_ranks

_sizes: "weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, int]]" = weakref.WeakKeyDictionary()


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """The number of hosts, and the ranks on this one. The first call for a group is collective."""
    rank, _, gather = membership(group, None, purpose="list of hosts")
    if group not in _sizes:
        _sizes[group] = core.FindDomain(rank, locate_ranks(gather, None)[1])[:2]
    return _sizes[group]


def get_logical_domain_size(group: dist.ProcessGroup, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """The same in hybrid mode; otherwise all the ranks count as one host's."""
    if as_flag("allow_hybrid_mode", allow_hybrid_mode):
        return get_physical_domain_size(group)
    return 1, membership(group, None)[1]
