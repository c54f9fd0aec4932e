"""Which GEMMs are timed: the layers of DeepSeek-V3 and of Qwen3-235B, and random ones."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import chain, product
from types import ModuleType

from moego.bench.gemms import dense, m_grouped, weight_gradients
from moego.bench.gemms.draws import draw_groups, draw_size
from moego.bench.gemms.measure import Build, on_gpu, on_host
from moego.bench.results import Cases

Builds = Iterator[tuple[str, Build]]

LINEAR = (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 8192)
EXPERT = (4096, 7168), (7168, 2048), (3072, 4096)
TRAINING = (8, 4096, 4096, 7168), (32, 2048, 7168, 2048), (128, 512, 1536, 2048)  # groups, mean rows, N and K
DRAWS = 8


def _inference() -> Builds:
    for family, rows in ("dense-small", (1, 16, 128)), ("dense-middle", (256, 512)), ("dense-large", (1000, 4096)):
        for m, (n, k) in product(rows, LINEAR):
            yield f"{family}/m{m}-n{n}-k{k}", partial(dense.fp8, m, n, k)
    for family, build, loads in (
        ("masked-small", m_grouped.masked, ((32, 4), (32, 16), (8, 48))),
        ("masked-large", m_grouped.masked, ((2, 512), (32, 192))),
        ("masked-skewed", m_grouped.masked, ((32, 16), (16, 128))),
        ("contiguous", m_grouped.contiguous, ((4, 4096), (32, 256))),
        ("psum", m_grouped.psum, ((32, 32), (32, 512))),
        ("offset", m_grouped.offset, ((4, 16), (9, 32))),
    ):
        for (count, m), (n, k) in product(loads, EXPERT):
            groups = draw_groups(count, m, skewed=family == "masked-skewed")
            yield f"{family}/g{count}-m{m}-n{n}-k{k}", partial(build, groups, n, k)
    for n, k in EXPERT:
        yield f"masked-fp4/g32-m16-n{n}-k{k}", partial(m_grouped.masked_fp4, 32, 16, n, k)
    for sms, m in product((112, 64), (32, 512)):
        name = f"masked-fewer-sms/sms{sms}-g8-m{m}-n4096-k7168"
        yield name, partial(m_grouped.masked, draw_groups(8, m), 4096, 7168, sms=sms)
    for m, (n, k) in product((16, 4096), EXPERT):
        yield f"bf16/m{m}-n{n}-k{k}", partial(dense.bf16, m, n, k)


def _training() -> Builds:
    for m, n in EXPERT:
        yield f"wgrad/m{m}-n{n}-k4096", partial(weight_gradients.dense_fp8, m, n, 4096)
    for layout, (count, m, n, k) in product(("nt", "nn"), TRAINING):
        name = f"bf16-grouped/{layout}-g{count}-m{m}-n{n}-k{k}"
        yield name, partial(m_grouped.bf16, draw_groups(count, m), n, k, layout=layout)
    for kind, build in ("bf16", weight_gradients.k_grouped_bf16), ("fp8", weight_gradients.k_grouped_fp8):
        for count, m, n, k in TRAINING:
            yield f"k-grouped/{kind}-g{count}-m{m}-n{n}-k{k}", partial(build, draw_groups(count, m), n, k)


def _drawn() -> Builds:
    """These show whether a gain is general, so the planner's cost model must not be fitted to them."""
    draw = random.Random(0)
    size = partial(draw_size, draw)

    for _ in range(2 * DRAWS):
        m, n, k = size(130, 8192), size(1024, 16384, 128), size(512, 12288, 128)
        yield f"drawn-dense/m{m}-n{n}-k{k}", partial(dense.fp8, m, n, k)
    for family, build in ("masked", m_grouped.masked), ("contiguous", m_grouped.contiguous), ("psum", m_grouped.psum):
        for load in ("even", "skewed") * (DRAWS // 2):
            count, m, n, k = size(4, 32), size(64, 1024), size(1024, 8192, 128), size(512, 8192, 128)
            groups = draw_groups(count, m, skewed=load == "skewed")
            draw.shuffle(groups.sizes)
            yield f"drawn-{family}/{load}-g{count}-m{m}-n{n}-k{k}", partial(build, groups, n, k)


def cases(peer: ModuleType | None) -> Cases:
    for name, build in chain(_inference(), _training(), _drawn()):
        yield name, partial(on_gpu, build, peer)
    yield "host-gemm/dense", partial(on_host, partial(dense.fp8, 16, 4096, 7168), peer)
