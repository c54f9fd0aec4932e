"""How a group's ranks fall into sets that can map each other's memory."""

import weakref

import torch.distributed as dist

from moego._runtime.checks import as_flag
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import locate_ranks

_sizes: "weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, int]]" = weakref.WeakKeyDictionary()


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """Returns the number of NVLink domains in a process group, and the number of ranks in this rank's domain.

    A domain is the ranks that can map each other's memory, usually those of one host. The first call for a group is
    collective, and later ones return the same answer without communication.
    """
    rank, _, gather = membership(group, None, purpose="list of hosts")
    if group not in _sizes:
        _sizes[group] = core.FindDomain(rank, locate_ranks(gather, None)[1])[:2]
    return _sizes[group]


def get_logical_domain_size(group: dist.ProcessGroup, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Returns `(num_scaleout_ranks, num_scaleup_ranks)`, as an `ElasticBuffer` on this group would have them.

    Args:
        group: A process group.
        allow_hybrid_mode: If True, the result is that of `get_physical_domain_size`, whose first call for a group is
            collective. If False, it is `(1, ranks)`, and the call is not collective.
    """
    if as_flag("allow_hybrid_mode", allow_hybrid_mode):
        return get_physical_domain_size(group)
    return 1, membership(group, None)[1]
