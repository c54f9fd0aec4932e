"""Generates text from a Hugging Face MoE model whose experts run on moego. It needs `pip install moego[transformers]`.

python examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?" --perplexity text.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moego

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a name on the hub, or a folder")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
parser.add_argument("--perplexity", type=Path, help="a text file, whose first 512 tokens are scored before and after")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
model.to(device).requires_grad_(False)


def score(label: str) -> None:
    if arguments.perplexity:
        tokens = tokenizer(arguments.perplexity.read_text(), return_tensors="pt").input_ids[:, :512].to(device)
        print(f"Perplexity of {tokens.numel()} tokens, {label}: {model(tokens, labels=tokens).loss.exp():.3f}")


score("with the stock experts")
moego.swap_experts(model)
score("with moego's")

prompt = arguments.prompt
if tokenizer.chat_template:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
    )
inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(device)
generated = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(generated[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
