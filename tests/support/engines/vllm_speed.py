"""Times one of vLLM's MoE layers, stock and with the plugin, for experts that are not plain SwiGLU.

PYTHONPATH=tests python -m support.engines.vllm_speed [PATTERN] [--moe-backend NAME]

A time is the GPU's, in a CUDA graph, and includes the routing and any padding, since some of vLLM's kernels do those
too. Each case has a process, so that all compile at once. They then take the GPU in turn.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import sys
from functools import partial
from unittest.mock import patch

import torch

from moego.bench.timing import graph_timer, in_turns
from support.engines.environment import LOOPBACK_ONLY
from support.engines.vllm_forms import TOLERANCE, UNGATED, build, build_stock, gpt_oss, load_alike
from support.engines.vllm_layers import running_vllm

RELU2 = {"activation": "relu2_no_mul", **UNGATED}
# The weights' format; the experts, the top-k, the hidden size and the intermediate size; and a maker of the form.
MODELS = {
    "gemma/bf16": ("bf16", (128, 8, 2816, 704), partial(dict, activation="gelu_tanh")),
    "nemotron/bf16": ("bf16", (128, 6, 2688, 1856), RELU2.copy),
    "nemotron/fp8": ("fp8", (128, 6, 2688, 1920), RELU2.copy),  # widened to whole blocks
    "gpt-oss/bf16": ("bf16", (32, 4, 2880, 2880), gpt_oss),
}
TOKENS = 1, 32, 4096


def random_inputs(tokens, experts, hidden):
    """A token's logits all differ, so that every router picks the same experts."""
    logits = torch.rand(tokens, experts, device="cuda").argsort(1) / 16
    return {"hidden_states": torch.randn(tokens, hidden, device="cuda").bfloat16(), "router_logits": logits.bfloat16()}


def measure(model, tokens, stock_backend, parent):
    """Tells its parent when it has compiled, waits for its turn, and sends a row of the table."""
    weights, (experts, top_k, hidden, intermediate), form = MODELS[model]
    with running_vllm() as config:
        from vllm.forward_context import set_forward_context

        options = form() | {"num_experts": experts, "top_k": top_k}
        options |= {"hidden_size": hidden, "intermediate_size": intermediate}
        with patch.object(config.kernel_config, "moe_backend", stock_backend):
            stock = build_stock(weights, **options)
        layers = stock, build(weights, **options)
        load_alike(layers, experts, hidden, intermediate)
        torch.cuda.empty_cache()
        routings = 12 if tokens < 16 else 2  # so that the weights do not stay in L2
        inputs = [random_inputs(tokens, experts, hidden) for _ in range(routings)]
        with torch.inference_mode(), set_forward_context(None, config, num_tokens=tokens):
            want, got = (layer.runner(**inputs[0])[:, :hidden].float() for layer in layers)
            gap = ((got - want).norm() / want.norm()).item()
            parent.send("compiled")
            parent.recv()
            times = in_turns([graph_timer([partial(layer.runner, **given) for given in inputs]) for layer in layers])
        kernel = type(stock.experts.quant_method.moe_kernel.fused_experts).__name__
        row = f"{times[0]:9.1f} {times[1]:9.1f} {times[0] / times[1]:8.2f}x {gap:7.4f}  {kernel}"
    parent.send((row, gap <= 2 * TOLERANCE[weights != "bf16"]))
    parent.poll(None)  # until the parent ends, since leaving the GPU would disturb the next case's times


def start(*arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=measure, args=(*arguments, theirs), daemon=True).start()
    theirs.close()  # or a read would not see the process end
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='picks cases by names such as "gemma/bf16/32"')
    parser.add_argument("--moe-backend", default="auto", help="that of stock vLLM")
    arguments = parser.parse_args()
    os.environ.update(LOOPBACK_ONLY, MOEGO_VLLM_EXPERTS="1", VLLM_LOGGING_LEVEL="ERROR")
    cases = {f"{model}/{tokens}": (model, tokens) for model in MODELS for tokens in TOKENS}
    names = [name for name in cases if re.search(arguments.pattern, name)]
    workers = {name: start(*cases[name], arguments.moe_backend) for name in names}
    print(torch.cuda.get_device_name())
    for worker in workers.values():
        with contextlib.suppress(EOFError):
            worker.recv()
    print(f"{'':20}{'stock, µs':>9} {'plugin':>9} {'speed-up':>9} {'gap':>7}  stock vLLM's kernel")
    all_agree = True
    for name, worker in workers.items():
        try:
            worker.send("your turn")
            row, agrees = worker.recv()
        except (EOFError, OSError):
            row, agrees = "its process ended with the error above", False
        print(f"{name:20}{row}{'' if agrees else '  FAILED'}", flush=True)
        all_agree &= agrees
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()
