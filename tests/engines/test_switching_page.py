"""The table of names in docs/switching.md says what engines will find."""

import contextlib
import itertools
import pkgutil
import re
from pathlib import Path

import pytest
import torch.distributed as dist

import deep_ep
from support.layers import random_tokens

PAGE = Path(__file__).parents[2] / "docs" / "switching.md"


def expanded(pattern):
    parts = (part.split(",") for part in re.split("[{}]", pattern))
    return map("".join, itertools.product(*parts))


def listed_names():
    """Yields each name's owner, the name, and whether the page says that it works."""
    table = PAGE.read_text().split("\n## Names\n")[1].split("\n## ")[0]
    for row in [line for line in table.splitlines() if line.startswith("|")][2:]:
        owners, patterns, status = row.strip("| ").split(" | ")
        works = {"Works": True, "Absent": False}[re.match(r"\w+", status)[0]]
        for owner, pattern in itertools.product(re.findall("`(.+?)`", owners), re.findall("`(.+?)`", patterns)):
            yield from ((owner, name, works) for name in expanded(pattern))


def exists(owner, name, instances):
    *modules, name = name.split(".")
    path = ".".join([owner, *modules])
    with contextlib.suppress(ImportError, AttributeError):
        pkgutil.resolve_name(f"{path}.{name}")  # a submodule is an attribute only once it is imported
    return hasattr(instances[path] if path in instances else pkgutil.resolve_name(path), name)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_what_is_said_to_work_exists_and_what_is_said_to_be_absent_does_not(group):
    tokens, hidden, experts, topk = 2, 256, 4, 1
    x, topk_idx, _ = random_tokens(tokens, hidden, experts, topk, "cpu")
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, 1, experts)
    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=tokens, hidden=hidden, num_topk=topk, device="cpu")
    instances = {  # whose constructors set attributes
        "deep_ep.Buffer": deep_ep.Buffer(group, size, size, low_latency_mode=True, device="cpu"),
        "deep_ep.EventOverlap": deep_ep.EventOverlap(),
        "deep_ep.ElasticBuffer": elastic,
        "deep_ep.HybridEPBuffer": deep_ep.HybridEPBuffer(group, hidden, tokens, experts, device="cpu"),
        "deep_ep.EPHandle": elastic.dispatch(x, topk_idx, num_experts=experts)[3],
    }
    names = list(listed_names())
    assert {works for _, _, works in names} == {True, False}
    wrong = [f"{owner}.{name}" for owner, name, works in names if exists(owner, name, instances) != works]
    assert not wrong, wrong
