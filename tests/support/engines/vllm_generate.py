"""One rank of vLLM's offline engine. Takes the path of its result, the prompts' lengths, and `LLM`'s arguments."""

import json
import os
import random
import sys
import time
from pathlib import Path

from support.engines import tracing

VOCABULARY = 4096
SECONDS_FOR_THE_LAST_STEP = 2

tracing.install()  # here, because vLLM's workers import this module again


def requests(lengths, rank):
    """Each prompt and its sampling parameters, by its index. The second rank has fewer, in another order."""
    from vllm import SamplingParams

    generator, by_index = random.Random(1), {}
    for index, length in enumerate(lengths):
        prompt = [generator.randrange(2, VOCABULARY) for _ in range(length)]
        sampling = SamplingParams(
            temperature=0,
            max_tokens=12 if rank else 24,
            ignore_eos=True,
            prompt_logprobs=0,
            logprobs=0,
            detokenize=False,
            # Two greedy runs soon part. Forcing the tokens of half of the requests keeps their steps comparable.
            allowed_token_ids=None if index % 2 else prompt[:1],
        )
        by_index[index] = {"prompt_token_ids": prompt}, sampling
    indices = list(by_index)[:0:-1][: len(lengths) * 3 // 4] if rank else list(by_index)
    return {index: by_index[index] for index in indices}


def log_probabilities(steps, tokens):
    return [step[token].logprob for step, token in zip(steps, tokens, strict=True) if step]


def main(result, lengths, arguments):
    from vllm import LLM

    rank, ranks = (
        int(os.environ.get("VLLM_DP_RANK", 0)),
        int(os.environ.get("VLLM_DP_SIZE") or os.environ.get("WORLD_SIZE", 1)),
    )
    llm, by_index = LLM(**arguments), requests(lengths, rank)
    prompts, sampling = map(list, zip(*by_index.values(), strict=True))
    answers = {}
    for index, output in zip(by_index, llm.generate(prompts, sampling, use_tqdm=False), strict=True):
        generated = output.outputs[0]
        answers[index] = {
            "prompt": log_probabilities(output.prompt_logprobs, output.prompt_token_ids),
            "generated": log_probabilities(generated.logprobs, generated.token_ids),
            "tokens": list(generated.token_ids),
        }
    result.write_text(json.dumps(answers))

    while len(list(result.parent.glob("*.json"))) < ranks:  # this rank's experts still serve the other's tokens
        time.sleep(0.1)
    time.sleep(SECONDS_FOR_THE_LAST_STEP)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
