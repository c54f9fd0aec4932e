"""SGLang's HTTP server on two ranks, against the same model in transformers."""

import json

import pytest
import torch

from support.engines.checkpoints import Qwen3
from support.engines.environment import needs
from support.engines.jobs import DEADLINE_SECONDS, Job, run_side_by_side, selected_runs
from support.engines.loopback import free_ports
from support.engines.sglang_generate import NEW_TOKENS

FLAGS = {"deepep": [], "deepep_v2": ["--deepep-v2-mode", "hybrid"], "megamoe": []}
EXCHANGE_CALLS = {
    "deepep": ["Buffer.dispatch", "Buffer.combine", "Buffer.low_latency_dispatch", "Buffer.low_latency_combine"],
    "deepep_v2": ["ElasticBuffer.dispatch", "ElasticBuffer.combine"],
    "megamoe": [],
}
GEMM_CALLS = {
    "deepep": ["m_grouped_fp8_gemm_nt_contiguous"],
    "deepep_v2": ["m_grouped_fp8_gemm_nt_contiguous"],
    "megamoe": ["mega_moe_pre_dispatch_sm90", "fp8_mega_moe"],
}
# Small embeddings and a weak attention leave most of each logit to the experts.
MODEL = Qwen3(
    hidden=1024,
    intermediate=512,
    experts=8,
    vocabulary=1024,
    embedding_size=0.25,
    logits_gain=1,
    router_gain=3,
    experts_gain=1,
    attention_gain=0.3,
)

pytestmark = [
    pytest.mark.gpu,
    needs("sglang"),
    pytest.mark.timeout(DEADLINE_SECONDS + 300),
    pytest.mark.parametrize("run", FLAGS),
]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("sglang"), torch.Generator().manual_seed(0)
    checkpoint = MODEL.save(folder / "qwen")
    prompts = [torch.randint(2, MODEL.vocabulary, [size], generator=generator).tolist() for size in (10, 20, 30, 40)]
    jobs = {}
    for run in sorted(selected_runs(request)):
        arguments = checkpoint, free_ports(), json.dumps(prompts), "--moe-a2a-backend", run, *FLAGS[run]
        jobs[run] = Job(folder / run, "sglang_generate", arguments, [{}], ranks=2)
    run_side_by_side(jobs.values())
    return jobs


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    from transformers import AutoModelForCausalLM

    checkpoint = MODEL.save(tmp_path_factory.mktemp("transformers") / "qwen", quantised=False)
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, experts_implementation="eager")


def test_moego_serves(jobs, run):
    jobs[run].results()
    calls = jobs[run].calls()
    assert {f"deep_ep.{name}" for name in EXCHANGE_CALLS[run]} <= calls
    assert {f"deep_gemm.{name}" for name in GEMM_CALLS[run]} <= calls


@torch.no_grad()
def test_greedy_tokens_agree_with_transformers(jobs, reference, run):
    (answers,), gaps, same = jobs[run].results(), [], []
    for answer in answers:
        tokens = torch.tensor(answer["tokens"])
        assert len(tokens) == NEW_TOKENS
        logits = reference(torch.tensor([answer["prompt"] + answer["tokens"]])).logits[0, -NEW_TOKENS - 1 : -1]
        want = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        gaps.append((torch.tensor(answer["log_probabilities"]) - want).abs())
        same.append(logits.argmax(1) == tokens)
    gap, share = torch.cat(gaps).mean().item(), torch.cat(same).float().mean().item()
    print(f"{run}: {share:.0%} of the tokens are the same, and their log-probabilities differ by {gap:.3f}")
    assert share >= 0.6  # FP8 activations change the order of tokens that are almost tied
    assert gap < 0.2  # a lost expert would make it 0.6
