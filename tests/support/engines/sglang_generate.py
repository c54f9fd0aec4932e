"""Starts SGLang's server on two ranks, and asks it to continue some prompts together and then one alone.

Takes the path of its result, the checkpoint, the first port, the prompts, and more arguments for the server.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.engines.loopback import HOST, request, wait_until

NEW_TOKENS = 8
GRAPHS = {"decode": {"bs": [4], "max_bs": 4}, "prefill": {"backend": "disabled"}}
VARIABLES = {
    "SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "512",
    "SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK": "512",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # other engines take and free memory meanwhile
    "TQDM_MININTERVAL": "300",
}


def start_server(folder, checkpoint, port, arguments):
    flags = f"""
        --host {HOST} --port {port} --nccl-port {port + 1} --skip-tokenizer-init --skip-server-warmup --tp-size 2
        --attention-backend triton --sampling-backend pytorch --grammar-backend none --disable-custom-all-reduce
        --max-total-tokens 4096 --mem-fraction-static 0.8 --max-running-requests 8
        --chunked-prefill-size 512 --max-prefill-tokens 512
    """.split()
    command = [sys.executable, "-m", "support.engines.sglang_server", "--model-path", checkpoint, *flags]
    variables = VARIABLES | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}
    return subprocess.Popen(
        [*command, "--cuda-graph-config", json.dumps(GRAPHS), *arguments], env=os.environ | variables
    )


def generate(port, prompts):
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    outputs = request(port, "/generate", {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True})
    return [
        {
            "prompt": prompt,
            "tokens": output["output_ids"],
            "log_probabilities": [step[0] for step in output["meta_info"]["output_token_logprobs"]],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def main(result, checkpoint, port, prompts, arguments):
    server = start_server(result.parent, checkpoint, port, arguments)
    wait_until(lambda: request(port, "/model_info"), [server])
    result.write_text(json.dumps(generate(port, prompts) + generate(port, prompts[-1:])))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4]), sys.argv[5:])
