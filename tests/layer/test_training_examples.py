"""The examples that train transformers models, at tiny sizes and with nothing to download."""

import json
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import peft
import pytest
import tokenizers
import torch
import transformers

from moego.moe import operator

EXAMPLES = Path(__file__).parents[2] / "examples"
SENTENCE = "the router sends each token to a few of its experts"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example on the CPU, in this process, since importing transformers takes longer than these runs."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run_example


def save_model_and_text(folder, family="granitemoe"):
    """Returns the arguments that name them."""
    vocabulary = {word: index for index, word in enumerate(SENTENCE.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    (folder / "text.txt").write_text(f"{SENTENCE}\n" * 20)
    return "--model", folder / "model", "--text", folder / "text.txt", "--output", folder / "adapter"


@pytest.mark.parametrize(
    ("family", "options", "dtype"),
    [
        ("granitemoe", [], torch.bfloat16),
        ("granitemoe", ["--quantize", "fp8"], torch.float8_e4m3fn),
        ("mixtral", ["--quantize", "mxfp4"], torch.int8),
        ("qwen3_moe", ["--quantize", "fp8"], torch.float8_e4m3fn),
    ],
)
def test_lora_lowers_the_loss_and_saves_an_adapter_for_the_stock_model(
    run, tmp_path, monkeypatch, family, options, dtype
):
    dtypes, apply = set(), operator.apply
    monkeypatch.setattr(operator, "apply", lambda *inputs: dtypes.add(inputs[3].down.dtype) or apply(*inputs))
    sizes = "--steps", 20, "--batch", 2, "--length", 16, "--learning-rate", 0.005
    output = run("finetune_lora.py", *save_model_and_text(tmp_path, family), *sizes, *options)
    stock, swapped, trained = (float(line.split()[-1]) for line in output.out.splitlines() if "Held-out" in line)
    assert dtypes == {dtype}
    assert swapped == pytest.approx(stock, rel=0.02)
    assert trained < swapped / 2
    assert "loss=" in output.err

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokens = torch.arange(len(SENTENCE.split()))[None]
    assert peft.PeftModel.from_pretrained(model, tmp_path / "adapter")(tokens, labels=tokens).loss < stock / 2


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("granitemoe", [], "the text has 220 tokens, but needs 2048"),
        ("gpt_oss", ["--length", 16, "--quantize", "fp8"], "--quantize needs a model with SwiGLU experts"),
    ],
)
def test_lora_refuses_a_short_text_and_experts_that_it_cannot_quantize(run, tmp_path, capsys, family, options, message):
    with pytest.raises(SystemExit):
        run("finetune_lora.py", *save_model_and_text(tmp_path, family), *options)
    assert message in capsys.readouterr().err


def test_the_loss_curves_fall_together_and_are_drawn(run, tmp_path):
    losses, chart = tmp_path / "losses.json", tmp_path / "losses.svg"
    output = run("loss_curves.py", losses, "--steps", 24, "--batch", 2, "--length", 32, "--layers", 1, "--hidden", 128)
    curves = json.loads(losses.read_text())["losses"]
    assert list(curves) == ["stock", "stock, rounded start", "moego BF16", "moego FP8"]
    assert len({tuple(curve) for curve in curves.values()}) == 4  # or two runs were the same one
    for (name, curve), row in zip(curves.items(), output.out.splitlines()[2:], strict=True):
        assert curve[-1] < curve[0] - 1
        assert curve == pytest.approx(curves["stock"], abs=0.05)
        mean, gap, _ = map(float, row.removeprefix(name).split())
        gaps = (torch.tensor(curve) - torch.tensor(curves["stock"])).unfold(0, 20, 1).mean(1)
        assert (mean, gap) == pytest.approx((sum(curve) / 24, gaps.abs().max().item()), abs=1e-4)

    run("plot_losses.py", losses, chart)
    assert set(curves) <= set(ElementTree.parse(chart).getroot().itertext())
