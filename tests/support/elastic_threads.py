"""Runs an asynchronous layer on four ranks that are threads, in a process with its own number of hardware queues."""

import moego
from support.elastic import World
from support.elastic_layer import ASYNCHRONOUS, Step, refill
from support.layers import assert_near, plain_layer, random_experts
from support.ranks import Shape


def main():
    shape, weights = Shape(4, 48, 256, 16, 4), random_experts(16, 256, 128, "cuda")
    experts = [moego.MoELayer(*(w[4 * rank :][:4] for w in weights), quantize=True) for rank in range(4)]
    world, batches = World(shape, "cuda", timeout_seconds=10), shape.batches("cuda", 48)
    steps = [Step(shape, *given, ASYNCHRONOUS) for given in zip(world.buffers, batches, experts, strict=True)]
    for _ in range(32):
        refill(shape, batches)
        outputs = world.together(lambda rank, _: steps[rank].run())
        for buffer, batch, got in zip(world.buffers, batches, outputs, strict=True):
            buffer.synchronize()
            assert_near(got, plain_layer(batch.x, batch.topk_idx, batch.weights, *weights), 0.08)


if __name__ == "__main__":
    main()
