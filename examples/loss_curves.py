"""Compares the losses of a small Qwen3-MoE, trained alike with stock experts and moego's in BF16 and FP8.

The model reads bytes of Python's standard library, and sees none twice. Its parameters are FP32, under BF16 autocast.
transformers' `grouped_mm` ignores autocast, so the stock experts compute in FP32.

Training amplifies any difference in rounding. To show by how much, a second stock run starts from the same weights
rounded to BF16. A gap of about that run's size is noise.

python examples/loss_curves.py losses.json                # needs `pip install moego[transformers]`
python examples/plot_losses.py losses.json losses.svg     # needs matplotlib
"""

import argparse
import copy
import json
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import moego

WINDOW = 20  # steps in the moving average
LAST_STEPS = 50


def round_parameters(model: Any) -> None:
    """Not `model.bfloat16().float()`, which would round the rotary embedding's frequencies too."""
    for parameter in model.parameters():
        parameter.detach().copy_(parameter.detach().bfloat16())


# What each run does to its copy of the model.
RUNS: dict[str, Callable[[Any], object]] = {
    "stock": lambda model: None,
    "stock, rounded start": round_parameters,
    "moego BF16": moego.swap_experts,
    "moego FP8": lambda model: moego.swap_experts(model, fp8_training=True),
}


def read_batches(steps: int, batch: int, length: int) -> torch.Tensor:
    """Returns `[steps, batch, length]`: pieces of the text that do not overlap, in a random order."""
    text = bytearray().join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    if len(text) < (needed := steps * batch * length):
        raise SystemExit(f"steps * batch * length is {needed}, but must be at most {len(text)}, the text's bytes")
    pieces = torch.frombuffer(text, dtype=torch.uint8).unfold(0, length, length)
    return pieces[torch.randperm(len(pieces))[: steps * batch]].view(steps, batch, length).long()


def build_model(layers: int, hidden: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 64,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=hidden,
        norm_topk_prob=True,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def train(model: Any, batches: torch.Tensor, learning_rate: float) -> torch.Tensor:
    """Returns each step's loss. The rate rises for a tenth of the steps, and then falls along a cosine."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())  # item() would wait for the GPU in every step
    return torch.stack(losses).cpu()


def smooth(losses: torch.Tensor) -> torch.Tensor:
    return losses.unfold(0, min(WINDOW, len(losses)), 1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path, help="the JSON file for the losses")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="bytes in a sequence")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--hidden", type=int, default=256, help="also the experts' size; a multiple of 128")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = read_batches(arguments.steps, arguments.batch, arguments.length).to(device)
    initial = build_model(arguments.layers, arguments.hidden).to(device)
    settings = {name: value for name, value in vars(arguments).items() if name != "output"} | {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "stock_experts": initial.config._experts_implementation,
    }
    print(", ".join(f"{name} {value}" for name, value in settings.items()))
    print(f"{'Run':<22}{f'Mean of last {min(LAST_STEPS, arguments.steps)}':>17}{'Largest gap':>13}{'Seconds':>9}")

    curves: dict[str, torch.Tensor] = {}
    for name, prepare in RUNS.items():
        start, model = time.perf_counter(), copy.deepcopy(initial)
        prepare(model)
        losses = curves[name] = train(model, batches, arguments.learning_rate)
        gap = (smooth(losses) - smooth(curves["stock"])).abs().max()
        seconds = time.perf_counter() - start
        print(f"{name:<22}{losses[-LAST_STEPS:].mean():17.4f}{gap:13.4f}{seconds:9.1f}", flush=True)

        # After every run, so that an interruption keeps those that are finished.
        runs = {run: [round(loss, 5) for loss in curve.tolist()] for run, curve in curves.items()}
        arguments.output.write_text(json.dumps({"settings": settings, "window": WINDOW, "losses": runs}) + "\n")


if __name__ == "__main__":
    main()
