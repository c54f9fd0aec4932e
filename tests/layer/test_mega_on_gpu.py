"""Mega MoE in the ways that only a GPU has: large tiles, and calls that are only queued."""

import pytest
import torch

import deep_gemm
from support.mega import FORMS, World
from support.ranks import Shape
from support.reference import same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("intermediate", [640, 896], ids=["gathered", "packed"])
@pytest.mark.parametrize("form", ["block", "sglang", "mxfp4"])
def test_small_and_large_tiles_give_the_same_bits(form, intermediate):
    """Both GEMMs have an odd number of blocks along K. With few SMs the planner prefers multicast."""
    world = World(Shape(1, 900, 384, 2, 3), form, "cuda", FORMS[form].shared, intermediate)
    world.fill([900])
    world.run()
    world.check()
    want = world.outputs[0].clone()
    for sms, multiples in (132, (64, 128)), (132, (128, 256)), (4, (128, 256)), (4, (96, 1)):
        deep_gemm.set_num_sms(min(sms, torch.cuda.get_device_properties().multi_processor_count))
        deep_gemm.set_block_size_multiple_of(multiples)
        world.outputs[0].zero_()
        world.run()
        assert same_bits(world.outputs[0], want), (sms, multiples)


def test_a_bf16_shared_expert_may_end_within_a_tile():
    world = World(Shape(1, 200, 72, 2, 3), "bf16", "cuda", "bf16", 40)
    for count in 2, 200:
        world.fill([count])
        world.run()
        world.check()


@pytest.mark.parametrize("form", ["bf16", "block", "mxfp4"])
@pytest.mark.parametrize("counts", [False, True], ids=["plain", "with counters"])
def test_an_eager_call_does_not_wait_for_the_gpu(form, counts):
    world = World(Shape(1, 70, 256, 2, 3), form, "cuda")
    counters = torch.zeros(2, dtype=torch.int32, device="cuda") if counts else None
    world.fill([70])
    for _ in range(2):  # the first call loads the kernels
        torch.cuda._sleep(1_000_000_000)
        (slept := torch.cuda.Event()).record()
        world.call(0, cumulative_local_expert_recv_stats=counters)
        has_waited = slept.query()
        torch.cuda.synchronize()
    assert not has_waited
    world.check()


def test_on_one_rank_a_bad_id_makes_its_token_nan_and_fails_the_next_call():
    world = World(Shape(1, 70, 256, 2, 3), "mxfp4", "cuda")
    world.fill([70])
    world.run()
    world.symm[0].topk_idx[1, 0] = 2
    torch.cuda._sleep(100_000_000)  # or the call's later kernels could already find the fault
    world.call(0)
    assert world.outputs[0].isnan().any(1).nonzero().tolist() == [[1]]
    world.symm[0].topk_idx[1, 0] = 0  # or the next call would leave a fault of its own for a later test
    with pytest.raises(RuntimeError, match=r"topk_idx\[1\] holds 2"):
        world.call(0)
