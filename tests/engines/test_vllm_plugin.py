"""vLLM with its routed experts on moego's layer, against stock vLLM and a reference in BF16."""

import pytest
import torch

from support.engines import vllm_forms, vllm_layers
from support.engines.checkpoints import LAYERS, Qwen3
from support.engines.environment import needs
from support.engines.jobs import DEADLINE_SECONDS, Job, run_side_by_side, selected_runs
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


# All have the same weights. So stock vLLM in FP8 is the measure for MXFP4 too: it casts the activations as moego does,
# which its backends for MXFP4 may not.
MODEL = Qwen3(experts_fit_mxfp4=True)
FORMATS = {"bf16": {"quantised": False}, "fp8": {}, "mxfp4": {"mxfp4": True}}

# The checkpoint's format, and the run.
RUNS = {
    "reference": ("bf16", generation({}, {})),
    "stock": ("fp8", generation({}, {})),
    "stock-compiled": ("fp8", generation(compiled(GRAPH_SIZES), {})),
    "fp8": ("fp8", generation({}, PLUGIN)),
    "fp8-compiled": ("fp8", generation(compiled(GRAPH_SIZES), PLUGIN)),
    "fp8-two-ranks": ("fp8", generation(TENSOR_PARALLEL, PLUGIN)),
    "bf16": ("bf16", generation({}, PLUGIN)),
    "mxfp4-compiled": ("mxfp4", generation(compiled(GRAPH_SIZES), PLUGIN)),
    "mxfp4-two-ranks": ("mxfp4", generation(TENSOR_PARALLEL, PLUGIN)),
}
BASELINES = "reference", "stock", "stock-compiled"


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("vllm-plugin"), selected_runs(request)
    if wanted:  # the single layers need no engine
        wanted |= set(BASELINES)
    formats = {RUNS[name][0] for name in wanted}
    checkpoints = {form: MODEL.save(folder / f"qwen-{form}", **FORMATS[form]) for form in FORMATS if form in formats}
    jobs = {name: run.job(folder / name, checkpoints[form]) for name, (form, run) in RUNS.items() if name in wanted}
    for name in "layers", "forms":
        jobs[name] = Job(folder / name, f"vllm_{name}", [], [VARIABLES | PLUGIN], ranks=1)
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


@pytest.mark.parametrize("run", [name for name in RUNS if name not in BASELINES])
def test_it_takes_every_layer_and_is_as_close_to_the_reference_as_stock_fp8(jobs, run):
    like = "stock-compiled" if "compiled" in run else "stock"  # compiling changes the rest of the model's rounding
    gaps, stock_gaps = gaps_to_the_reference(jobs, run), gaps_to_the_reference(jobs, like)
    print(f"{run}: prefill and decode {gaps}, against stock vLLM's {stock_gaps}")
    assert jobs[run].log().count("moego runs ") == LAYERS
    assert "moego leaves" not in jobs[run].log()
    assert all(gap < MOST_GAP_OVER_STOCK * stock for gap, stock in zip(gaps, stock_gaps, strict=True))


@pytest.mark.parametrize("run", ["stock"])
def test_without_the_setting_it_takes_none(jobs, run):
    jobs[run].results()
    assert "moego runs " not in jobs[run].log()


@pytest.mark.parametrize("check", [check.__name__ for check in vllm_layers.CHECKS])
def test_its_layers(jobs, check):
    (failures,) = jobs["layers"].results()
    assert failures[check] is None, failures[check]


@pytest.mark.parametrize("check", [check.__name__ for check in vllm_forms.CHECKS])
def test_its_forms(jobs, check):
    (failures,) = jobs["forms"].results()
    assert failures[check] is None, failures[check]
