"""vLLM with its routed experts on moego's layer, against stock vLLM and a reference in BF16."""

import pytest
import torch

from support.engines import vllm_layers
from support.engines.checkpoints import LAYERS, Qwen3
from support.engines.environment import needs
from support.engines.jobs import DEADLINE_SECONDS, Job, run_side_by_side
from support.engines.vllm_runs import GRAPH_SIZES, TENSOR_PARALLEL, VARIABLES, Generation, compiled

pytestmark = [pytest.mark.gpu, needs("vllm"), pytest.mark.timeout(DEADLINE_SECONDS + 300)]

PLUGIN = {"MOEGO_VLLM_EXPERTS": "1"}
NO_WARM_UP = {"VLLM_DEEP_GEMM_WARMUP": "skip"}

# A request's generated tokens err alike, and its mean gap varies by a third. With these, the ratio of two runs' gaps
# varies by about 5%.
MORE_PROMPTS = (12,) * 136
MOST_GAP_OVER_STOCK = 1.1


def generation(arguments, variables):
    return Generation("qwen", arguments, NO_WARM_UP | variables, more_prompts=MORE_PROMPTS)


# Whether the checkpoint is in FP8, and the run. Both checkpoints have the same weights.
RUNS = {
    "reference": (False, generation({}, {})),
    "stock": (True, generation({}, {})),
    "stock-compiled": (True, generation(compiled(GRAPH_SIZES), {})),
    "fp8": (True, generation({}, PLUGIN)),
    "fp8-compiled": (True, generation(compiled(GRAPH_SIZES), PLUGIN)),
    "fp8-two-ranks": (True, generation(TENSOR_PARALLEL, PLUGIN)),
    "bf16": (False, generation({}, PLUGIN)),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm-plugin")
    checkpoints = {fp8: Qwen3().save(folder / f"qwen-{fp8}", quantised=fp8) for fp8 in (False, True)}
    jobs = {name: run.job(folder / name, checkpoints[fp8]) for name, (fp8, run) in RUNS.items()}
    jobs["layers"] = Job(folder / "layers", "vllm_layers", [], [VARIABLES | PLUGIN], ranks=1)
    run_side_by_side(jobs.values())
    return jobs


def gaps_to_the_reference(jobs, run):
    """The mean gaps between the log-probabilities of the prompts' tokens, and of the forced generated ones."""
    answers, (reference,) = jobs[run].results()[0], jobs["reference"].results()
    forced = [index for index in reference if int(index) % 2 == 0]

    def mean_gap(part, indices):
        gaps = [torch.tensor(answers[index][part]) - torch.tensor(reference[index][part]) for index in indices]
        return torch.cat(gaps).abs().mean().item()

    return mean_gap("prompt", reference), mean_gap("generated", forced)


@pytest.mark.parametrize("run", ["fp8", "fp8-compiled", "fp8-two-ranks", "bf16"])
def test_it_takes_every_layer_and_is_as_close_to_the_reference_as_stock_fp8(jobs, run):
    like = "stock-compiled" if run == "fp8-compiled" else "stock"  # compiling changes the rest of the model's rounding
    gaps, stock_gaps = gaps_to_the_reference(jobs, run), gaps_to_the_reference(jobs, like)
    print(f"{run}: prefill and decode {gaps}, against stock vLLM's {stock_gaps}")
    assert jobs[run].log().count("moego runs ") == LAYERS
    assert "moego leaves" not in jobs[run].log()
    assert all(gap < MOST_GAP_OVER_STOCK * stock for gap, stock in zip(gaps, stock_gaps, strict=True))


def test_without_the_setting_it_takes_none(jobs):
    jobs["stock"].results()
    assert "moego runs " not in jobs["stock"].log()


@pytest.mark.parametrize("check", [check.__name__ for check in vllm_layers.CHECKS])
def test_its_layers(jobs, check):
    (failures,) = jobs["layers"].results()
    assert failures[check] is None, failures[check]
