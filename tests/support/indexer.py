"""Inputs for the attention indexer, and its definition in plain PyTorch.

Unless `normal`, values are small integers and scales are powers of two, so that every backend must match exactly.
"""

from dataclasses import dataclass, replace

import torch

import deep_gemm
from support.reference import E2M1

GARBAGE_PAGE = 2**31 - 7


@dataclass(frozen=True)
class Form:
    heads: int = 64
    dim: int = 128
    fp4: bool = False
    dtype: torch.dtype = torch.float32  # of the weights and the logits
    normal: bool = False
    mxfp8: bool = False

    def __str__(self):
        kind = "fp4" if self.fp4 else "mxfp8" if self.mxfp8 else "fp8"
        return f"h{self.heads}-d{self.dim}-{kind}-{str(self.dtype)[6:]}"

    def rows(self, *shape, scaled):
        """Returns the data, their scales and what they stand for."""
        if self.fp4:
            codes = torch.randint(16, (*shape, self.dim), dtype=torch.uint8)
            data = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8)
            return data, *self.block_scaled(E2M1[codes.long()])
        values = torch.randn(*shape, self.dim) if self.normal else torch.randint(-3, 4, (*shape, self.dim))
        data = values.to(torch.float8_e4m3fn)
        if self.mxfp8:
            return data, *self.block_scaled(data.float())
        if not scaled:
            return data, None, data.float()
        scales = torch.rand(shape) + 0.5 if self.normal else torch.exp2(torch.randint(-2, 3, shape).float())
        return data, scales, data.float() * scales[..., None]

    def block_scaled(self, values):
        exponents = torch.randint(126, 128, (*values.shape[:-1], 4), dtype=torch.uint8)
        factors = torch.exp2(exponents[..., : self.dim // 32] - 127.0).repeat_interleave(32, -1)
        return exponents.view(torch.int32).squeeze(-1), values * factors

    def weights(self, tokens):
        shape = tokens, self.heads
        return (torch.randn(shape) if self.normal else torch.randint(-2, 3, shape)).to(self.dtype)


def definition(q, keys, weights, starts, ends, columns):
    """`keys` is `[requests, keys, dim]`, and `q` is `[requests, tokens, heads, dim]`."""
    products = torch.einsum("rthd,rkd->rthk", q, keys).flatten(0, 1)
    logits = torch.einsum("th,thk->tk", weights.float(), products.relu())
    logits = torch.nn.functional.pad(logits, (0, columns - keys.shape[1]))
    key = torch.arange(columns)
    return logits.masked_fill((key < starts[:, None]) | (key >= ends[:, None]), -torch.inf).to(weights.dtype)


def _moved(value, device):
    if isinstance(value, tuple):
        return tuple(_moved(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


@dataclass
class Call:
    function: object
    arguments: dict
    expected: torch.Tensor

    def __getitem__(self, name):
        return self.arguments[name]

    def __call__(self, **changes):
        return self.function(**self.arguments | changes)

    def on(self, device):
        return replace(self, arguments={name: _moved(value, device) for name, value in self.arguments.items()})

    def check(self, **changes):
        got = self(**changes)
        assert got.numel() == 0 or got.stride(0) * got.element_size() % 1024 == 0
        if not (self.arguments | changes)["clean_logits"]:
            got = got.cpu().masked_fill(self.expected == -torch.inf, -torch.inf)
        torch.testing.assert_close(got.cpu(), self.expected, rtol=0, atol=0, equal_nan=True)


def unpaged(form, keys, starts, ends):
    starts, ends = torch.as_tensor(starts, dtype=torch.int32), torch.as_tensor(ends, dtype=torch.int32)
    *q, wide_q = form.rows(len(starts), form.heads, scaled=False)
    *kv, wide_keys = form.rows(keys, scaled=True)
    weights = form.weights(len(starts))
    arguments = {"q": tuple(q), "kv": tuple(kv), "weights": weights, "clean_logits": True, "logits_dtype": form.dtype}
    arguments |= {"cu_seq_len_k_start": starts, "cu_seq_len_k_end": ends}
    expected = definition(wide_q[None], wide_keys[None], weights, starts, ends, keys)
    return Call(deep_gemm.fp8_fp4_mqa_logits, arguments, expected)


def as_cache(data, scales):
    pages, page_keys, row_bytes = data.shape
    parts = [part.flatten(1).view(torch.uint8) for part in (data, scales)]
    return torch.cat(parts, 1).view(pages, page_keys, 1, row_bytes + 4)


def paged(form, lengths, next_n, page_keys=64, shares=132):
    """Requests draw their pages from a small pool. Table entries past a request's length are garbage."""
    lengths = torch.as_tensor(lengths, dtype=torch.int32)
    ends = lengths if lengths.dim() == 2 else lengths[:, None] - torch.arange(next_n).flip(0)
    longest = max([0, *ends.flatten().tolist()])
    requests, pages, width = len(lengths), 23, longest // page_keys + 1
    *q, wide_q = form.rows(requests, next_n, form.heads, scaled=False)
    data, scales, wide_pages = form.rows(pages, page_keys, scaled=True)
    weights, table = form.weights(requests * next_n), torch.randint(pages, (requests, width), dtype=torch.int32)
    keys, columns = wide_pages[:, :longest][table.long()].flatten(1, 2)[:, :longest], longest + 3
    expected = definition(wide_q, keys, weights, torch.zeros(ends.numel()), ends.flatten(), columns)
    table[torch.arange(width) * page_keys >= ends.amax(1, keepdim=True)] = GARBAGE_PAGE

    def function(**arguments):
        if "schedule_meta" not in arguments:
            sizes = arguments["context_lens"], page_keys, shares, arguments.get("indices")
            arguments["schedule_meta"] = deep_gemm.get_paged_mqa_logits_metadata(*sizes)
        return deep_gemm.fp8_fp4_paged_mqa_logits(**arguments)

    arguments = {"q": tuple(q), "kv_cache": as_cache(data, scales), "weights": weights, "context_lens": lengths}
    arguments |= {"block_table": table, "max_context_len": columns, "clean_logits": True, "logits_dtype": form.dtype}
    return Call(function, arguments, expected)
