"""Dispatch, one expert GEMM and combine on a single rank. It runs on a Hopper GPU if there is one, else on the CPU."""

import os

import torch
import torch.distributed as dist

import deep_ep
import deep_gemm

tokens, hidden, experts, topk = 16, 512, 8, 2

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, 1, experts)
buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True)

x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=buffer.device)
gates, chosen = torch.rand(tokens, experts, device=buffer.device).topk(topk)
weights = torch.randn(experts, hidden, hidden, device=buffer.device)
values, scales = zip(*(deep_gemm.per_block_cast_to_fp8(w, use_ue8m0=False) for w in weights), strict=True)

rows, counts, handle, _event, _hook = buffer.low_latency_dispatch(x, chosen, tokens, experts)
results = x.new_empty(rows[0].shape)
deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, (torch.stack(values), torch.stack(scales)), results, counts, expected_m=4)
y, _event, _hook = buffer.low_latency_combine(results, chosen, gates, handle)

want = torch.einsum("tk,tknh,th->tn", gates, weights[chosen], x.float())
print(f"relative error of FP8 against FP32: {(y - want).norm() / want.norm():.3f}")
dist.destroy_process_group()
