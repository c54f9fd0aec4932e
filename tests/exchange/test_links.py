"""Ranks of one host that cannot write to each other's memory, or are told not to."""

import json
import threading
import warnings

import pytest
import torch

import deep_ep
from moego._runtime.core import core
from moego.bench.ranks import in_threads
from support import normal
from support.programs import run_ranks
from support.ranks import Shape, World, build_buffer, build_buffers, communicators

LOCAL = {"cpu": "shared memory", "cuda": "pointers"}
BETWEEN = {"cpu": "gloo", "cuda": "NCCL"}
UNMAPPABLE = {"cpu": "is another file here", "cuda": "it has been freed"}


def unmappable(memory):
    return memory | {"Inode": 0, "Allocation": 0}


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change, (writer, owner), ...)` changes the owner's offer as the writer gets it, in every try."""
    thread, new_buffer, attach = threading.local(), core.NewBuffer, core.AttachBuffer

    def note_rank(rank, *arguments):
        thread.rank = rank
        return new_buffer(rank, *arguments)

    def spoil(change, *links):
        def attach_changed(buffer_id, text):
            offers = json.loads(text)
            for writer, owner in links:
                if writer == thread.rank:
                    offers[owner]["Memory"] = change(offers[owner]["Memory"])
            return attach(buffer_id, json.dumps(offers))

        monkeypatch.setattr(core, "NewBuffer", note_rank)
        monkeypatch.setattr(core, "AttachBuffer", attach_changed)

    return spoil


@pytest.fixture
def elsewhere(device):
    """Makes an offer lead to memory that can be mapped, but is not its rank's."""
    ordinal = {"cpu": -1, "cuda": 0}[device]
    buffer_id, *_, offer = core.NewBuffer(
        0, 1, ordinal, 1 << 20, 0, False, 0, 1.0, 1, f"[{core.Locate(ordinal, False)}]"
    )
    yield lambda _: json.loads(offer)["Memory"]
    ticket = core.CloseBuffer(buffer_id)
    while not core.Await(ticket):
        pass


def build_world(device, islands, kind=World, **options):
    """Builds on one host, and checks the islands. Returns the world and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        world = kind(Shape(ranks=len(islands), experts=2 * len(islands)), device, **options)
    count = len(set(islands))
    for rank, (buffer, island) in enumerate(zip(world.buffers, islands, strict=True)):
        place = count, islands.count(island), ord(island) - ord("a"), islands[:rank].count(island)
        assert tuple(buffer.runtime.domain) == place
    world.shape.hosts = islands if count > 1 else None
    return world, [str(warning.message) for warning in caught if warning.category is UserWarning]


def test_links_that_work_leave_the_memory_zeroed_and_give_no_warning(device):
    world, messages = build_world(device, "aaa")
    assert messages == []
    for buffer in world.buffers:
        assert buffer.transport == LOCAL[device]
        assert not buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True).cpu().any()


def test_ranks_that_cannot_map_each_other_use_the_other_transport(device, spoil):
    spoil(unmappable, (2, 0))
    world, messages = build_world(device, "aab")
    assert {buffer.transport for buffer in world.buffers} == {f"{LOCAL[device]} and {BETWEEN[device]}"}
    assert len(messages) == 2  # rank 1 is not concerned
    for message in messages:
        assert f"will use {BETWEEN[device]}, which is slower" in message
        assert "ranks [2] could not write to the memory of rank 0" in message
        assert UNMAPPABLE[device] in message
    world.round_trip()


@pytest.mark.parametrize("kind", [World, normal.World])
def test_so_do_ranks_whose_writes_are_lost(device, elsewhere, spoil, kind):
    spoil(elsewhere, (0, 1))
    world, messages = build_world(device, "aba", kind)
    assert len(messages) == 2
    for message in messages:
        assert message.endswith("ranks [0] could not write to the memory of rank 1 (a test write did not arrive)")
    world.round_trip()


def test_links_that_only_the_new_islands_have_are_tested_too(monkeypatch, spoil):
    """Rank 2 starts apart from rank 0, and so from rank 1, which joins it once its own link to rank 0 has failed."""
    locate = core.Locate
    known = {"FailedLinks": [{"Writer": 0, "Owner": 2, "Cause": ""}]}
    monkeypatch.setattr(core, "Locate", lambda *arguments: json.dumps(json.loads(locate(*arguments)) | known))
    spoil(unmappable, (0, 1), (1, 2))
    world, _ = build_world("cpu", "abc")
    assert {buffer.transport for buffer in world.buffers} == {"gloo"}
    world.round_trip()


def test_an_elastic_buffer_reports_the_final_islands(spoil):
    def build(shape, comm):
        return deep_ep.ElasticBuffer(None, comm=comm, num_bytes=1 << 20, device="cpu")

    spoil(unmappable, (0, 2), (1, 3))
    with pytest.warns(UserWarning, match="could not write") as caught:
        buffers = build_buffers(Shape(ranks=4), build)
    assert {(buffer.num_rdma_ranks, buffer.num_nvlink_ranks) for buffer in buffers} == {(2, 2)}
    assert {warning.filename for warning in caught} == {__file__}


def test_without_another_transport_the_error_names_the_link(device, spoil):
    spoil(unmappable, (1, 0))
    comms = communicators(2)

    def build(rank):
        expected = rf"must be initialised.* ranks \[1\] could not write to the memory of rank 0 .*{UNMAPPABLE[device]}"
        with pytest.raises(RuntimeError, match=expected):
            build_buffer(None, comms[rank], device=device)

    in_threads(2, build)


def test_forbidding_nvlink_makes_each_rank_an_island(device):
    world, messages = build_world(device, "abc", allow_nvlink_for_low_latency_mode=False)
    assert ({buffer.transport for buffer in world.buffers}, messages) == ({BETWEEN[device]}, [])
    world.round_trip()


def test_but_not_without_low_latency_mode():
    def build(shape, comm):
        return deep_ep.Buffer(None, 1 << 20, comm=comm, allow_nvlink_for_low_latency_mode=False, device="cpu")

    assert {buffer.transport for buffer in build_buffers(Shape(), build)} == {"shared memory"}


def test_processes_that_cannot_reach_each_other_carry_on(device):
    run_ranks("link_processes", "one_is_out_of_reach", "aaa", device)


@pytest.mark.gpu
def test_gpu_memory_goes_with_the_last_process_that_maps_it():
    run_ranks("link_processes", "large_buffers", "aa", "cuda")
