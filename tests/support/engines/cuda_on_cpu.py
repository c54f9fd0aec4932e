"""Megatron-Core names the GPU and its streams everywhere. These replacements let its own code run on the CPU."""

import contextlib

import torch
import torch.distributed as dist


class IdleStream:
    """Stands for a stream or an event. The CPU's work is already in order."""

    def __init__(self, *_arguments, **_keywords):
        pass

    def __getattr__(self, _method):
        return IdleStream


def install():
    zeros, all_to_all_single = torch.zeros, dist.all_to_all_single

    def zeros_on_cpu(*shape, device=None, **options):
        return zeros(*shape, device="cpu" if device == "cuda" else device, **options)

    def all_to_all_with_lists(output, input, output_split_sizes=None, input_split_sizes=None, **options):
        splits = (None if sizes is None else list(map(int, sizes)) for sizes in (output_split_sizes, input_split_sizes))
        return all_to_all_single(output, input, *splits, **options)

    torch.zeros, dist.all_to_all_single = zeros_on_cpu, all_to_all_with_lists
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = IdleStream
    torch.cuda.stream = contextlib.nullcontext
    torch.Tensor.record_stream = lambda _tensor, _stream: None
