"""The table of names in docs/switching.md says what engines will find."""

import contextlib
import itertools
import pkgutil
import re
from pathlib import Path

import pytest

import deep_ep
from support.engines import vllm
from support.engines.model import EXPERTS

RANKS = 1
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


@pytest.mark.parametrize("device", ["cpu"])
def test_what_is_said_to_work_exists_and_what_is_said_to_be_absent_does_not(me):
    batch, elastic = me.batch(2), vllm.elastic_buffer(me, capacity=2)
    instances = {  # whose constructors set attributes
        "deep_ep.Buffer": vllm.decode_buffer(me),
        "deep_ep.EventOverlap": deep_ep.EventOverlap(),
        "deep_ep.ElasticBuffer": elastic,
        "deep_ep.EPHandle": elastic.dispatch(batch.x, batch.topk_idx, num_experts=EXPERTS)[3],
    }
    names = list(listed_names())
    assert {works for _, _, works in names} == {True, False}
    wrong = [f"{owner}.{name}" for owner, name, works in names if exists(owner, name, instances) != works]
    assert not wrong, wrong
