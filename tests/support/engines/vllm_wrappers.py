"""Calls vLLM's own wrappers and warm-ups of DeepGEMM. The result has each check's failure, or null."""

import sys
from pathlib import Path

import torch

from support.engines.checks import record_failures
from support.layers import assert_near
from support.reference import E4M3, dequantise, random_operand

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def prefill_logits_start_at_each_row_s_first_key(wrappers, _warm_ups):
    q, k = (torch.randn(shape, device=DEVICE).to(E4M3) for shape in ((8, 64, 128), (512, 128)))
    scales, weights = torch.ones(512, device=DEVICE), torch.randn(8, 64, device=DEVICE)
    starts = torch.tensor([0] * 4 + [256] * 4, dtype=torch.int32, device=DEVICE)
    got = wrappers.fp8_fp4_mqa_logits((q, None), (k, scales), weights, starts, starts + 200, 200)
    of_all_keys = torch.einsum("mh,mhn->mn", weights, (q.float() @ k.float().T).relu())
    assert_near(got, of_all_keys.gather(1, starts[:, None] + torch.arange(200, device=DEVICE)), 0.005)


def the_einsum_warms_up_and_multiplies(wrappers, warm_ups):
    tokens, groups, columns, depth, recipe = 20, 2, 1024, 4096, (1, 128, 128)
    weights, rows = (
        random_operand((groups, columns, depth), 128, DEVICE),
        random_operand((tokens, groups, depth), 1, DEVICE),
    )
    warm_ups._deepgemm_fp8_einsum_warmup(*weights, recipe, False, False, tokens)
    got = torch.full((tokens, groups, columns), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    wrappers.fp8_einsum("bhr,hdr->bhd", rows, weights, got, recipe=recipe, use_128x4_sfd_layout=False)
    assert_near(got, torch.einsum("bhr,hdr->bhd", dequantise(rows, 1), dequantise(weights, 128)), 0.005)


CHECKS = prefill_logits_start_at_each_row_s_first_key, the_einsum_warms_up_and_multiplies


def main(result):
    from vllm.model_executor.warmup import deep_gemm_warmup as warm_ups
    from vllm.utils import deep_gemm as wrappers

    assert wrappers._import_deep_gemm().__name__ == "deep_gemm", "vLLM took its bundled copy"
    record_failures(result, CHECKS, wrappers, warm_ups)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
