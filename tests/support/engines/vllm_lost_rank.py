"""Starts two fault-tolerant `vllm serve` ranks, kills the second, and carries on with the first.

Takes the path of its result, the checkpoint, the first port, and more arguments for the servers.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from support.engines.loopback import HOST, request, wait_until

SECONDS_TO_REACT = 40  # shorter than any of moego's timeouts: a dead rank must be noticed, not waited for


def write_tokenizer(folder, checkpoint):
    """The token `n` is the word `wn`."""
    folder.mkdir()
    vocabulary = json.loads((checkpoint / "config.json").read_text())["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, unk_token="w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(checkpoint / "config.json", folder)


def start_server(folder, checkpoint, port, rank, arguments):
    """Every expert has a copy on each rank."""
    flags = f"""
        --served-model-name model --host {HOST} --port {port + rank} --api-server-count 1
        --data-parallel-size 2 --data-parallel-rank {rank} --data-parallel-size-local 1
        --data-parallel-address {HOST} --data-parallel-rpc-port {port + 10}
        --enable-expert-parallel --all2all-backend deepep_low_latency
        --enable-fault-tolerance --cpu-distributed-timeout-seconds 15
        --enable-eplb --eplb-config.num_redundant_experts 16 --eplb-config.rebalance=false
        --max-model-len 4096 --max-num-seqs 32 --max-num-batched-tokens 256
        --kv-cache-memory-bytes {256 << 20} --gpu-memory-utilization 0.04 --no-enable-prefix-caching
    """.split()
    command = [sys.executable, "-m", "support.engines.vllm_server", "serve", checkpoint]
    variables = {"NCCL_HOSTID": f"server-{port}-{rank}", "ENGINE_KILL_FILE": str(folder / f"kill-{rank}")}
    return subprocess.Popen(
        [*command, "--tokenizer", folder / "tokenizer", *flags, *arguments], env=os.environ | variables
    )


def status(port):
    return request(port, "/v1/fault_tolerance/status", timeout=2)["engines"][0]["status"]


def complete(port, tokens=8):
    body = {"model": "model", "prompt": "w5 w9 w77 w300 w41", "max_tokens": tokens, "temperature": 0}
    return request(port, "/v1/completions", body | {"ignore_eos": True})["choices"][0]["text"]


def keep_busy(port):
    with contextlib.suppress(OSError):  # the failure ends this request
        complete(port, 4000)


def main(result, checkpoint, port, arguments):
    write_tokenizer(result.parent / "tokenizer", checkpoint)
    servers = [start_server(result.parent, checkpoint, port, rank, arguments) for rank in range(2)]
    wait_until(lambda: status(port) == status(port + 1) == "healthy", servers)
    before = complete(port)
    complete(port + 1)  # so that the second rank has compiled its kernels too

    threading.Thread(target=keep_busy, args=[port], daemon=True).start()
    time.sleep(0.7)
    (result.parent / "kill-1").touch()
    wait_until(lambda: status(port) == "unhealthy", servers[:1], SECONDS_TO_REACT)

    instruction = {"instruction": "scale_down", "params": {"removed_dp_ranks": [1]}, "request_id": str(uuid.uuid4())}
    request(port, "/v1/fault_tolerance/apply", instruction)
    wait_until(lambda: status(port) == "healthy", servers[:1], SECONDS_TO_REACT)
    result.write_text(json.dumps({"before": before, "after": complete(port)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
