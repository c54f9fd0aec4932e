"""Times `MoELayer` on a GPU for five models' experts, at each of many numbers of tokens.

python tests/tuning/layer_sizes.py [PATTERN]

It prints microseconds. Run it before and after a change to the rules that choose the layer's way or its tiles.
"""

import re
import sys
from functools import partial
from itertools import product

import torch

from moego import MoELayer
from moego.bench.timing import device_us

MODELS = {  # the experts on one GPU, the hidden size, the intermediate size and the top-k
    "deepseek-v3": (32, 7168, 2048, 8),
    "qwen3-30b": (128, 2048, 768, 8),
    "qwen3-next": (512, 2048, 512, 10),
    "glm-air": (128, 4096, 1408, 8),
    "mixtral": (8, 4096, 14336, 2),
}
TOKENS = 1, 2, 4, 8, 32, 128, 512, 2048


def draw_inputs(tokens, experts, hidden, topk):
    """Some experts are more popular than others, as in a trained router."""
    popularity = 0.25 * torch.randn(experts, device="cuda")
    scores, ids = (torch.randn(tokens, experts, device="cuda") + popularity).topk(topk)
    return torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16), ids, scores.softmax(-1)


@torch.no_grad()
def main(pattern=""):
    print(f"{'tokens':18}", *(f"{tokens:7}" for tokens in TOKENS))
    for (model, (experts, hidden, intermediate, topk)), fp8 in product(MODELS.items(), (True, False)):
        if not re.search(pattern, name := f"{model}/{'fp8' if fp8 else 'bf16'}"):
            continue
        shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
        weights = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * shape[2] ** -0.5 for shape in shapes)
        layer, times = MoELayer(*weights, quantize=fp8), []
        for tokens in TOKENS:
            torch.manual_seed(tokens)
            routings = 12 if tokens < 16 else 2  # so that the weights do not stay in L2
            inputs = [draw_inputs(tokens, experts, hidden, topk) for _ in range(routings)]
            times.append(device_us([partial(layer, *given) for given in inputs]))
        print(f"{name:18}", *(f"{time:7.1f}" for time in times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
