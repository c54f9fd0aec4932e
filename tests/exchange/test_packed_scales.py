"""Normal mode with scales that are packed four to an int32, as SGLang sends them on Blackwell."""

import torch

from support.normal import World, arriving, send
from support.ranks import Shape
from support.reference import dispatch_cast, pack_exponents, same_bits


def test_column_major_packed_scales_arrive_unchanged(device):
    world = World(Shape(hidden=1024), device)
    batches = world.batches(40, 25)
    casts = [dispatch_cast(batch.x, round_scale=True) for batch in batches]
    words = [pack_exponents(scales) for _, scales in casts]
    sent = [(cast[0].to(device), packed.T.contiguous().T.to(device)) for cast, packed in zip(casts, words, strict=True)]
    dispatched = world.together(lambda rank, buffer: send(world.shape, buffer, batches[rank], sent[rank]))
    for rank, ((values, scales), *_) in enumerate(dispatched):
        as_bytes = [cast[0].view(torch.uint8) for cast in casts]
        assert same_bits(values.view(torch.uint8), arriving(world.shape, batches, rank, as_bytes))
        assert same_bits(scales, arriving(world.shape, batches, rank, words))
