"""Fine-tunes a Hugging Face MoE model with LoRA on its attention, while its frozen experts run on moego.

It needs `pip install moego[transformers] peft`.

python examples/finetune_lora.py --text book.txt --quantize fp8 --output adapter
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import moego

DOCS = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
# Their experts have MoELayer's default form. Those of other models may need its `form`, `clamp` or biases.
SWIGLU_MODELS = "granitemoe", "mixtral", "qwen3_moe"

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name, or a folder")
parser.add_argument("--text", type=Path, nargs="+", default=DOCS, help="UTF-8 files; by default, moego's docs")
parser.add_argument("--output", default="adapter", help="the folder for the adapter")
parser.add_argument("--quantize", choices=["fp8", "mxfp4"], help="casts the experts, to save memory")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
parser.add_argument("--learning-rate", type=float, default=5e-4)
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
text = "\n".join(path.read_text(encoding="utf-8") for path in arguments.text)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
if len(tokens) < (needed := 2 * arguments.batch * arguments.length):
    parser.error(f"the text has {len(tokens)} tokens, but needs {needed}: one batch to train on, and one to hold out")
sequences = tokens.unfold(0, arguments.length, arguments.length)
sequences = sequences[torch.randperm(len(sequences))]
held_out, training = sequences[: arguments.batch], sequences[arguments.batch :]

model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
if arguments.quantize and (model.config.model_type not in SWIGLU_MODELS or model.config.hidden_act != "silu"):
    parser.error(f"--quantize needs a model with SwiGLU experts, of one of these types: {', '.join(SWIGLU_MODELS)}")


@torch.no_grad()
def score(label: str) -> None:
    print(f"Held-out loss {label}: {model.eval()(held_out, labels=held_out).loss:.4f}")


score("with the stock experts")
moego.swap_experts(model)
if arguments.quantize:
    # swap_experts never casts weights. A MoELayer does, and takes the same arguments as the block that it replaces.
    quantize: Any = True if arguments.quantize == "fp8" else arguments.quantize
    for name in [name for name, _ in model.named_modules() if name.endswith(".experts")]:
        block = model.get_submodule(name)
        model.set_submodule(name, moego.MoELayer(block.gate_up_proj, block.down_proj, quantize=quantize))
score("with moego's")

lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
model = get_peft_model(model, lora).train()  # which freezes all but the adapter
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=arguments.learning_rate)
progress = trange(arguments.steps, desc="Training")
for _ in progress:
    batch = training[torch.randperm(len(training))[: arguments.batch]]
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    progress.set_postfix(loss=f"{loss.item():.4f}")
score("after training")

model.save_pretrained(arguments.output)
print(f"Saved the adapter in {arguments.output}")
