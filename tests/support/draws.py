"""Turns valid arguments into awkward or wrong ones. Arguments are a dict whose values may be lists."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch

from support.reference import E4M3

MARGIN = 256  # bytes of NaN on both sides of every tensor
DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, E4M3, torch.float8_e5m2),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
]
STRANGERS = [None, "text", 1.5, -1, 0, 3, 2**31, 2**70, (), (1, 2), (None, None, None), {}, object(), numpy.ones(1)]
GROUP_TABLES = ("masked_m", "grouped_layout", "offsets", "psum_layout")
SAME_AS_D = object()
UNSPECIFIED = object()  # a reference's answer where the caller broke a promise that nobody can check


@dataclass
class Entry:
    """A public function. `reference` takes the same arguments, and raises for those that have no meaning."""

    call: Callable
    make: Callable  # takes a Draw, and gives valid arguments on the CPU
    reference: Callable  # gives the result, or what `d` must become
    fixed_strides: tuple = ()  # the arguments that may be refused for their strides
    observe: Callable = lambda result, **arguments: result  # the part of a result that is defined
    on_device: bool = False  # the reference must round as the arguments' device does
    makes_mistakes: bool = True


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def size(self, most, unit=1):
        return unit * (0 if self.chance(0.05) else self.choice([1, most, *(self.randint(1, most) for _ in range(4))]))


def is_plain(x):
    return isinstance(x, torch.Tensor) and not x.is_meta and not x.is_sparse


def slots(holder, name=None):
    """Every argument and every entry of a list, as (the argument's name, container, key)."""
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield name or key, holder, key
        if isinstance(holder[key], list):
            yield from slots(holder[key], name or key)


def tensor_slots(arguments):
    return [(name, holder, key) for name, holder, key in slots(arguments) if is_plain(holder[key])]


def memory_of(x):
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def span(shape, strides):
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def view_in(memory, like, strides, first):
    return memory.view(like.dtype).as_strided(like.shape, strides, first)


def guarded(x, strides, offset=0):
    """A copy with these strides. Where they make elements share memory, the values change."""
    size, first = x.element_size(), MARGIN // x.element_size() + offset
    memory = torch.full(((first + span(x.shape, strides)) * size + MARGIN,), 0xFF, dtype=torch.uint8)
    place = view_in(memory, x, strides, first)
    one_of_each = tuple(slice(None if stride else 1) for stride in strides)
    place[one_of_each] = x[one_of_each]
    return place


def awkward(draw, x):
    """Turned, sliced, spread out, expanded, overlapping itself or at an odd address."""
    kind = draw.choice(["turned", "turned", "wider", "wider", "odd rows", "spread", "expanded", "windows", "offset"])
    order = list(range(x.dim()))
    if kind == "turned":
        order = draw.choice([order[:-2] + order[-2:][::-1], draw.sample(order, len(order))])
    strides, step = [0] * x.dim(), 2 if kind == "spread" else 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(x.shape[dim], 1)
        step += {"wider": -step % 16 + 16, "odd rows": 1, "windows": -(step // 2)}.get(kind, 0)
    if kind == "expanded" and order:
        strides[draw.choice(order)] = 0
    return guarded(x, strides, draw.choice([1, 3, 16]) if kind == "offset" else 0)


def overlay(draw, x, d):
    """The two in one piece of memory, at the same address or near it."""
    sizes = [span(y.shape, y.stride()) * y.element_size() for y in (x, d)]
    memory = torch.full((2 * MARGIN + max(sizes) // 16 * 16 + 128,), 0xFF, dtype=torch.uint8)
    new_d = view_in(memory, d, d.stride(), MARGIN // d.element_size()).copy_(d)
    return view_in(memory, x, x.stride(), (MARGIN + draw.choice([0, 16, 64])) // x.element_size()).copy_(x), new_d


def reshaped(draw, x):
    kind = draw.choice(["size", "size", "size", "more", "fewer"])
    if kind == "more" or x.dim() == 0:
        return x[None]
    dim = draw.randrange(x.dim())
    size = x.shape[dim]
    if kind == "fewer":
        return x.select(dim, 0) if size else x.flatten()
    wanted = draw.choice([0, 1, max(size - 1, 0), size + 1, size + 128])
    return x.index_select(dim, torch.arange(wanted) % size) if size else x


def spoil_content(draw, arguments):
    """A wrong type, number, length, dtype, shape or element. Says what it did."""
    name, holder, key = draw.choice(list(slots(arguments)))
    x = holder[key]
    if isinstance(x, list) and x and draw.chance(0.5):
        holder[key] = draw.choice([x[0], x[1:], [*x, 1]])
    elif type(x) is int and draw.chance(0.5):
        holder[key] = draw.choice([x + 1, x - 1, 2 * x, x // 4])
    elif not is_plain(x) or draw.chance(0.2):
        holder[key] = draw.choice([*STRANGERS, torch.ones(1)])
    elif x.numel() and (name in GROUP_TABLES or name == "sf") and draw.chance(0.5):
        values = [0.3, -2] if x.is_floating_point() else [-2, -1, 0, 1, 100, 128, 2**31 - 1]
        x[tuple(draw.randrange(size) for size in x.shape)] = draw.choice(values)
    else:
        holder[key] = reshaped(draw, x) if draw.chance(0.6) else x.float().to(draw.choice(DTYPES))
    return f"{name} spoiled"


def copied(arguments, device=None):
    """Copies whole pieces of memory, so that strides, alignment, aliasing and surroundings all carry over."""
    copies = {}

    def copy(x):
        if isinstance(x, list):
            return [copy(each) for each in x]
        if not is_plain(x):
            return x
        memory = memory_of(x)
        if memory.data_ptr() not in copies:
            copies[memory.data_ptr()] = memory.to(device or x.device, copy=True)
        return view_in(copies[memory.data_ptr()], x, x.stride(), x.storage_offset())

    return {name: copy(x) for name, x in arguments.items()}


def draw_arguments(draw, entry, device):
    """Gives the arguments, and what may be wrong with them; if that is None, the call must work."""
    arguments = entry.make(draw)
    kind = draw.choice([None] * 4 + ["content"] * 4 + ["strides", "aliasing", "device"])
    mistake = spoil_content(draw, arguments) if kind == "content" and arguments and entry.makes_mistakes else None
    tensors = tensor_slots(arguments)
    for name, holder, key in tensors:
        free = name not in entry.fixed_strides
        if draw.chance(0.5) and (free or kind == "strides") and kind != "aliasing":
            holder[key], mistake = awkward(draw, holder[key]), mistake if free else f"strides of {name}"
        else:
            holder[key] = guarded(holder[key], holder[key].stride())
    if kind == "aliasing" and is_plain(arguments.get("d")):
        name, holder, key = draw.choice([slot for slot in tensors if slot[0] != "d"])
        (holder[key], arguments["d"]), mistake = overlay(draw, holder[key], arguments["d"]), f"{name} over d"
    arguments = copied(arguments, device)
    if kind == "device" and tensors:
        name, holder, key = draw.choice(tensor_slots(arguments))
        x, place = holder[key], draw.choice(["meta", "sparse"] + ["cpu", "cpu"] * (device != "cpu"))
        holder[key] = torch.zeros(x.shape, device=device).to_sparse().to(x.dtype) if place == "sparse" else x.to(place)
        mistake = f"{name} is {place}"
    if arguments.get("c") is SAME_AS_D:
        arguments["c"] = arguments["d"]
    return arguments, mistake


def valid_arguments(seed, entry):
    """Arguments on the CPU that have no mistake."""
    draw = Draw(seed)
    while True:
        arguments, mistake = draw_arguments(draw, entry, "cpu")
        if not mistake:
            return arguments
