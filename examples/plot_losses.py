"""Draws the losses that loss_curves.py wrote, and their gaps from the stock run. It needs matplotlib, and no PyTorch.

python examples/plot_losses.py losses.json losses.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("losses", type=Path, help="the JSON file")
parser.add_argument("output", type=Path, help="the chart, in the format of its suffix")
arguments = parser.parse_args()

results = json.loads(arguments.losses.read_text())
steps = results["settings"]["steps"]
window = min(results["window"], steps)
curves = {name: np.convolve(losses, np.ones(window) / window, "valid") for name, losses in results["losses"].items()}

# Text stays text, which keeps an SVG small. With fixed ids and no date, the same losses give the same file.
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moego"})
figure, (upper, lower) = plt.subplots(2, figsize=(7, 4.5), sharex=True, height_ratios=[2, 1], layout="constrained")
for (name, curve), color in zip(curves.items(), ["black", "darkgray", "tab:blue", "tab:orange"], strict=False):
    upper.plot(range(window, steps + 1), curve, color=color, linewidth=1.2, label=name)
    lower.plot(range(window, steps + 1), curve - curves["stock"], color=color, linewidth=1.2)
upper.set(
    title=f"Training loss, averaged over {window} steps ({results['settings']['device']})", ylabel="Nats per byte"
)
upper.legend(frameon=False)
lower.set(xlabel="Step", ylabel="Gap from stock")
figure.savefig(arguments.output, metadata={"Date": None})
