"""Layers on a process group whose calls time out or are interrupted. Run as `support.processes.main` describes."""

import os
import time
from unittest.mock import patch

import pytest
import torch.distributed as dist

import moego
from moego._runtime.core import core
from support.failures import interrupt
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.processes import main


class Model:
    def __init__(self, rank):
        self.weights, self.inputs = random_experts(4, 128, 128, rank.device), random_tokens(9, 128, 4, 2, rank.device)
        self.share = [weights[2 * rank.rank :][:2] for weights in self.weights]
        self.build_layer()

    def build_layer(self):
        self.layer = moego.MoELayer(*self.share, group=dist.group.WORLD).requires_grad_(False)

    def check(self):
        assert_near(self.layer(*self.inputs), plain_layer(*self.inputs, *self.weights), 0.01)


def new_layer_after_a_timeout(rank):
    os.environ["MOEGO_TIMEOUT_SECONDS"] = "0.5"
    old = Model(rank)
    if rank.rank == 0:
        with pytest.raises(moego.MissingRanksError):
            old.check()
    dist.barrier()
    del os.environ["MOEGO_TIMEOUT_SECONDS"]
    Model(rank).check()


def ctrl_c_while_a_peer_is_late(rank):
    model = Model(rank)
    model.check()
    if rank.rank == 0:
        interrupt(model.check)
    dist.barrier()
    if rank.rank == 1:
        with pytest.raises(RuntimeError, match="rank 0 rejected its own arguments or was interrupted"):
            model.check()
    for _ in range(2):
        model.check()


def new_layer_after_ctrl_c_in_a_call_that_a_peer_never_made(rank):
    model = Model(rank)
    model.check()
    if rank.rank == 0:
        interrupt(model.check)
    dist.barrier()
    model.build_layer()
    model.check()


def old_layer_after_ctrl_c_on_all_ranks_and_a_new_layer(rank):
    old = Model(rank)
    old.check()
    describe = core.FastRequestedTensors

    def interrupt_before_the_combine(buffer_id):
        described = describe(buffer_id)
        if described[0][0] == "values":
            raise KeyboardInterrupt
        return described

    with patch.object(core, "FastRequestedTensors", interrupt_before_the_combine), pytest.raises(KeyboardInterrupt):
        old.check()
    Model(rank).check()
    time.sleep(0.3 * rank.rank)  # long enough for a wait to ask whether its peer has gone
    old.check()


if __name__ == "__main__":
    main(globals())
