"""How engines run a layer: eagerly or from a graph, on one batch or on two that take turns.

A layer is a generator function of a batch, which returns the output. Wherever an engine lets the other batch run, it
yields None, or a hook for whoever runs next.
"""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from support.engines.model import Rank


def take_turns(layer, batches, runners):
    """Each runner calls the functions that it is given, for its own batch."""
    running, outputs, hook = dict(enumerate(map(layer, batches))), {}, None

    def advance(index):
        if hook is not None:
            hook()
        try:
            return next(running[index])
        except StopIteration as end:
            outputs[index] = end.value
            del running[index]

    while running:
        for index in list(running):
            hook = runners[index](partial(advance, index))
    return [outputs[index] for index in range(len(batches))]


@contextlib.contextmanager
def on_this_thread(me):
    """A schedule gives a function of a layer and its batches."""
    yield lambda layer, batches: take_turns(layer, batches, [lambda work: work()] * len(batches))


@contextlib.contextmanager
def on_two_new_threads(me):
    """Each has its own stream, which branches from the caller's and joins it again."""

    @torch.inference_mode()
    def on_stream(stream, work):
        with me.backend.stream(stream):
            return work()

    def runner(thread, stream):
        return lambda work: thread.submit(on_stream, stream, work).result()

    def forward(layer, batches):
        for stream in me.side_streams:
            stream.wait_stream(me.backend.current_stream())
        outputs = take_turns(layer, batches, list(map(runner, (first, second), me.side_streams)))
        for stream in me.side_streams:
            me.backend.current_stream().wait_stream(stream)
        return outputs

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in (first, second):
            thread.submit(me.backend.synchronize).result()  # so that it has its CUDA context before a capture begins
        yield forward


@dataclass
class Runner:
    """Runs a layer on new tokens, in inference mode, and compares each output with PyTorch's."""

    me: Rank
    layer: object
    fp8: bool = True
    schedule: object = on_this_thread

    def draw(self, tokens):
        return self.me.batch(tokens)

    def check(self, batch, output):
        self.me.check(batch, output, self.fp8)

    @torch.inference_mode()
    def run(self, *batches):
        with self.schedule(self.me) as forward:
            outputs = forward(self.layer, batches)
        for batch, output in zip(batches, outputs, strict=True):
            self.check(batch, output)

    def eager(self, *tokens):
        self.run(*map(self.draw, tokens))

    @torch.inference_mode()
    def capture(self, *tokens):
        """Returns a function that replays the graph with new routing. The CPU has no graphs, and calls again."""
        batches = list(map(self.draw, tokens))
        self.run(*batches)  # as a warm-up
        if self.me.device == "cpu":
            return partial(self.eager, *tokens)
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # or else an old buffer or graph could be freed in the middle of the capture
        with self.schedule(self.me) as forward, torch.cuda.graph(graph):
            outputs = forward(self.layer, batches)

        @torch.inference_mode()
        def replay():
            for batch in batches:
                for name, fresh in vars(self.draw(len(batch.x))).items():
                    getattr(batch, name).copy_(fresh)
            graph.replay()
            for batch, output in zip(batches, outputs, strict=True):
                self.check(batch, output)

        return replay

    def serve(self, *sizes, between=()):
        """Graphs of several sizes, each a tuple of batches' tokens, replayed out of order among other steps."""
        replays = [self.capture(*tokens) for tokens in sizes]
        for step in (replays[-1], *between, replays[0], partial(self.eager, *sizes[0]), *reversed(replays)):
            step()


def uneven(me, most):
    """A number of tokens: `most` on the first rank, down to none on the last."""
    return most * (me.ranks - 1 - me.rank) // (me.ranks - 1)


class NVFP4Runner(Runner):
    """Its tokens lose nothing in NVFP4, under a global scale that is a power of two, so BF16's tolerance holds."""

    def draw(self, tokens):
        batch = super().draw(tokens)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        blocks = torch.cat([magnitudes, -magnitudes])[torch.rand(tokens, batch.x.shape[1] // 16, 16).argsort()]
        batch.x.copy_((blocks * torch.exp2(torch.randint(-3, 0, (*blocks.shape[:2], 1)))).flatten(1))
        return batch
