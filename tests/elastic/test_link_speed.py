"""The SMs that a call takes follow the card's NVLink."""

import pytest

from deep_ep.buffers import elastic
from support.elastic import World
from support.ranks import Shape


@pytest.fixture
def pose_links(tmp_path, monkeypatch):
    def pose(links, gbs):
        report = "\n".join(f"Link {link}: {gbs} GB/s" for link in range(links))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{report}'")
        (tmp_path / "nvidia-smi").chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        elastic._gpu_link_speed.cache_clear()

    yield pose
    elastic._gpu_link_speed.cache_clear()


@pytest.mark.parametrize(("links", "gbs", "expected"), [(18, 50, 810), (8, 26.562, 400), (0, 0, 400)])
def test_a_faster_link_takes_more_sms_and_a_slower_one_no_fewer(pose_links, device, links, gbs, expected):
    pose_links(links, gbs)
    assert elastic._gpu_link_speed() == pytest.approx(expected)
    buffer = World(Shape(), device).buffers[0]
    at_that_speed = buffer.get_theoretical_num_sms(8, 3, nvlink_gbs=expected if device == "cuda" else 400)
    assert buffer.get_theoretical_num_sms(8, 3) == at_that_speed
