"""The GEMMs that the planner is tuned on. `moego bench` draws others, which show whether a gain is general."""

import random
from collections.abc import Callable
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from moego._runtime.constants import CONTIGUOUS, DENSE, K_GROUPED, MASKED, PACKED_K_GROUPED, PSUM
from moego.bench.gemms import dense, m_grouped, weight_gradients
from moego.bench.gemms.draws import draw_groups, draw_size
from moego.bench.gemms.problem import Problem

LINEAR = (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048), (5120, 4096), (576, 7168)
EXPERT = (4096, 7168), (7168, 2048), (3072, 4096), (2048, 768)
TRAINING = (8, 4096, 4096, 7168), (32, 2048, 7168, 2048), (128, 512, 1536, 2048), (16, 768, 2048, 4096)
DRAWS = 12
ALIGNMENT = 128

# As gemm.Format.
BLOCK_SCALES = {"FP8": True, "OutputBytes": 2}
ROW_SCALES = {"FP8": True, "BRowScales": True, "OutputBytes": 4}
BF16 = {"FP8": False, "OutputBytes": 2}
BF16_TRANSPOSED = {"FP8": False, "AMNMajor": True, "BMNMajor": True, "OutputBytes": 4}

ROW_GROUPED_FORMS = {
    "masked": (MASKED, m_grouped.masked),
    "contiguous": (CONTIGUOUS, m_grouped.contiguous),
    "psum": (PSUM, m_grouped.psum),
}


class Case(NamedTuple):
    family: str
    workload: dict  # as gemm.Workload, with a group's mean rows as M, and each one's as Sizes
    build: Callable[[str], Problem]  # on a device

    @property
    def name(self):
        return "{}/g{Groups}-m{M}-n{N}-k{K}".format(self.family, **self.workload)


def _case(family, format, form, sizes, build, group_rows=None):
    groups, m, n, k = sizes
    workload = {**format, "Form": form, "Groups": groups, "M": m, "N": n, "K": k, "Sizes": group_rows or [m]}
    if form in (CONTIGUOUS, PSUM):  # with no hint, the planner goes by the rows that are allocated
        allocated = sum(size + -size % ALIGNMENT for size in group_rows)
        if form == PSUM:
            allocated *= m_grouped.ALLOCATED_PER_USED_ROW
        workload |= {"MayHaveSpareRows": True} if form == PSUM else {"PaddedTo": ALIGNMENT}
        workload["AssumedM"] = allocated // groups - ALIGNMENT // 2
    return Case(family, workload, build)


def _dense(family, m, n, k):
    return _case(family, BLOCK_SCALES, DENSE, (1, m, n, k), partial(dense.fp8, m, n, k))


def _row_grouped(family, layout, count, m, n, k, skewed=False):
    form, build = ROW_GROUPED_FORMS[layout]
    groups = draw_groups(count, m, skewed)
    random.Random(m).shuffle(groups.sizes)
    return _case(family, BLOCK_SCALES, form, (count, m, n, k), partial(build, groups, n, k), groups.sizes)


def _inference():
    dense_rows = {"small": (1, 16, 32, 64, 128), "middle": (256, 512, 1024), "large": (4096,)}
    for size, rows in dense_rows.items():
        for m, (n, k) in product(rows, LINEAR):
            yield _dense(f"dense-{size}", m, n, k)
    loads = {
        "masked-small": [*product((2, 4, 8, 32), (16, 32, 48, 64, 96, 128)), (32, 4), (16, 96)],
        "masked-large": [(16, 160), (32, 192), (8, 256), (4, 256), (2, 512), (1, 1024)],
        "contiguous": [(8, 4096), (32, 512), (32, 256), (32, 64)],
        "psum": [(32, 1024), (32, 512), (32, 32)],
    }
    for family, groups in loads.items():
        for (count, m), (n, k) in product(groups, EXPERT):
            yield _row_grouped(family, family.split("-")[0], count, m, n, k)
    for m, (n, k) in product((16, 128, 768, 4096), [*EXPERT, LINEAR[0]]):
        yield _case("bf16", BF16, DENSE, (1, m, n, k), partial(dense.bf16, m, n, k))


def _training():
    for m, (n, k) in product((16, 128, 768, 4096), [*EXPERT, LINEAR[0]]):
        yield _case("wgrad", ROW_SCALES, DENSE, (1, m, n, k), partial(weight_gradients.dense_fp8, m, n, k))
    for count, tokens, n, k in TRAINING:
        groups, gradient = draw_groups(count, tokens), (count, n, k, tokens)
        forward = partial(m_grouped.bf16, groups, n, k, layout="nt")
        yield _case("bf16-grouped", BF16, CONTIGUOUS, (count, tokens, n, k), forward, groups.sizes)
        in_bf16 = partial(weight_gradients.k_grouped_bf16, groups, n, k)
        yield _case("k-grouped-bf16", BF16_TRANSPOSED, K_GROUPED, gradient, in_bf16)
        in_fp8 = partial(weight_gradients.k_grouped_fp8, groups, n, k)
        yield _case("k-grouped-fp8", ROW_SCALES, PACKED_K_GROUPED, gradient, in_fp8)


def _random():
    draw = random.Random("tuning")
    size = partial(draw_size, draw)

    for _ in range(2 * DRAWS):
        yield _dense("random-dense", size(130, 8192), size(1024, 16384, 128), size(512, 12288, 128))
    for layout, skewed in product(ROW_GROUPED_FORMS, (False, True) * (DRAWS // 2)):
        sizes = size(4, 32), size(64, 1024), size(1024, 8192, 128), size(512, 8192, 128)
        yield _row_grouped(f"random-{layout}", layout, *sizes, skewed)
    # With a few waves, the time depends most on sizes that the planner does not know.
    for layout, skewed in product(("masked", "masked", "contiguous", "psum"), (False, False, True) * (DRAWS // 2)):
        sizes = size(1, 12), size(128, 1024), size(1024, 8192, 128), size(1024, 8192, 128)
        yield _row_grouped(f"few-waves-{layout}", layout, *sizes, skewed)


def cases():
    return list(chain(_inference(), _training(), _random()))
