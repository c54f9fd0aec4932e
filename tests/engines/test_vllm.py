"""vLLM on moego, against vLLM on its bundled DeepGEMM. The measure is the gap between tokens' log-probabilities."""

import statistics

import pytest
import torch

from support.engines import vllm_wrappers
from support.engines.checkpoints import DeepseekV32
from support.engines.environment import needs
from support.engines.jobs import DEADLINE_SECONDS, run_side_by_side, selected_runs
from support.engines.vllm_runs import CHECKPOINTS, PROMPT_LENGTHS, RUNS, Generation

pytestmark = [pytest.mark.gpu, needs("vllm"), pytest.mark.timeout(DEADLINE_SECONDS + 300)]

REFERENCES = {"qwen": ["qwen-bundled"], "v32": ["v32-bundled", "v32-bundled-again"]}
GENERATIONS = [name for name, run in RUNS.items() if isinstance(run, Generation)]
COMPARED = [name for name in GENERATIONS if name not in REFERENCES[RUNS[name].model]]

# Two ranks round at other points than one, which moves Qwen3's mean gap by up to 0.12, or 0.18 if compiled.
# V3.2 differs from itself by 0.14 past the selected keys, and by 0.64 if it selects the wrong ones.
MOST_GAP = {"qwen": 0.2, "v32": 0.35}
USUAL_V32_NOISE = 0.14


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("vllm"), selected_runs(request)
    wanted |= {reference for name in wanted & set(COMPARED) for reference in REFERENCES[RUNS[name].model]}
    runs = {name: run for name, run in RUNS.items() if name in wanted}
    models = {run.model for run in runs.values()}
    checkpoints = {model: CHECKPOINTS[model].save(folder / model) for model in CHECKPOINTS if model in models}
    jobs = {name: run.job(folder / name, checkpoints.get(run.model)) for name, run in runs.items()}
    run_side_by_side(jobs.values())
    return jobs


def prompt_gaps(got, want):
    return (torch.tensor(got["prompt"]) - torch.tensor(want["prompt"])).abs()


def decode_gaps(got, want):
    """Of the tokens after the first, for as long as the two runs generate the same ones."""
    steps = min(len(got["tokens"]), len(want["tokens"]))
    same = next((step for step in range(steps) if got["tokens"][step] != want["tokens"][step]), steps)
    return [abs(got["generated"][step] - want["generated"][step]) for step in range(1, same)]


def late_gaps(answers, reference):
    """Each long request's mean gap, over the tokens whose keys the indexer selects."""
    first = DeepseekV32.SELECTED_KEYS
    long = [index for index, answer in answers.items() if len(answer["prompt"]) > first]
    return {index: prompt_gaps(answers[index], reference[index])[first:].mean().item() for index in long}


@pytest.mark.parametrize("run", GENERATIONS)
def test_the_intended_libraries_serve(jobs, run):
    for rank, _ in enumerate(jobs[run].results()):
        calls = jobs[run].calls(rank)
        assert RUNS[run].expected_calls() <= calls
        gemm_libraries = {call.rpartition(".")[0] for call in calls if not call.startswith("deep_ep.")}
        assert gemm_libraries <= {RUNS[run].gemm_library}


@pytest.mark.parametrize("run", COMPARED)
def test_prompts_and_generated_tokens_agree_with_the_bundled_deep_gemm(jobs, run):
    model, by_rank = RUNS[run].model, jobs[run].results()
    (reference,) = jobs[REFERENCES[model][0]].results()
    assert [len(answer["prompt"]) + 1 for answer in by_rank[0].values()] == PROMPT_LENGTHS[model]
    assert all(torch.tensor(answer["generated"]).isfinite().all() for each in by_rank for answer in each.values())
    prefill, decode, late = [], [], []
    for answers in by_rank:
        pairs = [(answer, reference[index]) for index, answer in answers.items()]
        prefill.append(torch.cat([prompt_gaps(*pair) for pair in pairs]).mean().item())
        decode += [gap for pair in pairs for gap in decode_gaps(*pair)]
        late += late_gaps(answers, reference).values()
    gaps = {
        "prefill": max(prefill),
        "decode": statistics.median(decode),
        "past the selected keys": max(late, default=0),
    }
    print(f"{run}:", *(f"{name} {gap:.3f};" for name, gap in gaps.items()))
    assert all(gap < MOST_GAP[model] for gap in [*prefill, *late, gaps["decode"]])


@pytest.mark.parametrize("run", ["v32-one-rank"])
def test_batched_long_prompts_are_within_the_bundled_deep_gemm_s_own_noise(jobs, run):
    (answers,), (reference,), (again,) = (jobs[name].results() for name in (run, *REFERENCES["v32"]))
    gaps, noise = late_gaps(answers, reference), late_gaps(again, reference)
    print(f"past the selected keys: {gaps}, against a noise of {noise}")
    assert len(gaps) == 2
    for index, gap in gaps.items():
        assert noise[index] < 2 * USUAL_V32_NOISE, "so much noise would hide a fault"
        assert gap < 1.5 * max(noise[index], USUAL_V32_NOISE)  # two runs may happen to batch and round alike


@pytest.mark.parametrize("run", ["qwen-no-nvcc"])
def test_without_nvcc_vllm_says_that_it_turns_deep_gemm_off(jobs, run):
    jobs[run].results()
    assert "DeepGEMM kernels are disabled" in jobs[run].log()


@pytest.mark.parametrize("check", [check.__name__ for check in vllm_wrappers.CHECKS])
@pytest.mark.parametrize("run", ["wrappers"])
def test_its_wrappers(jobs, run, check):
    (failures,) = jobs[run].results()
    assert failures[check] is None, failures[check]


@pytest.mark.parametrize("run", ["lost-rank"])
def test_a_server_carries_on_without_a_killed_rank(jobs, run):
    (texts,) = jobs[run].results()
    print(f"{run}: {texts}")
    before, after = texts["before"].split(), texts["after"].split()
    assert "deep_ep.Buffer.low_latency_dispatch" in jobs[run].calls()
    assert len(after) == len(before) > 0
    assert after[0] == before[0]  # rounding may part the later ones
