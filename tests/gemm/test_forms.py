"""Every form and format, element by element."""

import random
from itertools import product

import pytest
import torch

import deep_gemm
from support.cases import FORMS, Format, Maker
from support.reference import same_bits
from support.tiles import catalogue, fitting, forcing_tiles

every_form = pytest.mark.parametrize(("form", "format"), FORMS, ids=str)


@every_form
def test_ragged_shapes(device, form, format):
    draw = random.Random(f"{form} {format}")
    for attempt in range(6):
        n, k = (
            16 // format.output.itemsize * draw.randint(1, 40),
            draw.choice([16 * draw.randint(1, 80), draw.randint(1, 300)]),
        )
        groups, m = draw.choice([(1, 1), (3, 7), (35, 24), (4, 129), (2, 304)])
        maker = Maker(format, device, draw, exact=attempt % 3 > 0, n=n, k=k)
        case = getattr(maker, form)(groups, m)
        assert case.holds(case.result()), (groups, m, n, k)


@pytest.mark.gpu
@every_form
def test_every_tile_gives_the_same_bits(form, format):
    """Odd numbers of tiles and of SMs leave the last pair of a multicast with one block's work, or none."""
    draw, tiles = random.Random(form), catalogue(format.fp8, format.b_rows == 1)
    for groups, m, n, k, sms in [
        (3, 8, 8, 512, 0),
        (5, 648, 400 - 16 // format.output.itemsize, 1008, 0),
        (2, 1096, 648, 512, 5),
        (2, 136, 136, 4608, 0),  # more blocks of scales than a warp reads at once
        *[(35, 24, 40, 512, 0)] * (form == "depths"),  # more groups than one launch has maps for
    ]:
        case = getattr(Maker(format, "cuda", draw, exact=False, n=n, k=k), form)(groups, m)
        deep_gemm.set_num_sms(sms)
        want = case.result()
        assert case.holds(want)
        with forcing_tiles() as attempt:
            usable = fitting(attempt, tiles, case.result)
            for tile in usable:
                d = case.start.clone()
                attempt(tile, lambda case=case, d=d: case.run(d))
                assert same_bits(d, want), (tile, m)
        assert usable == tiles if format.layout == "nt" and format.output.itemsize == 2 else usable


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "fp8"), [*product(("masked", "labelled", "row_ends"), (True, False)), ("offsets", True)]
)
def test_a_last_wave_of_any_fullness_covers_every_row(form, fp8):
    """The number of SMs decides whether that wave's tiles are halved, and in which window of groups it starts."""
    draw, tiles = random.Random(form), [tile for tile in catalogue(fp8) if tile["Rows"] > 64]
    for groups, m in (3, 1100), (34, 200):
        case = getattr(Maker(Format(fp8), "cuda", draw, exact=True, n=392, k=512), form)(groups, m)
        want = case.want.to(case.start.dtype)
        with forcing_tiles() as attempt:
            for tile, sms in product(fitting(attempt, tiles, case.result), (4, 7, 12, 22, 38, 61, 96, 0)):
                deep_gemm.set_num_sms(sms)
                d = case.start.clone()
                attempt(tile, lambda case=case, d=d: case.run(d))
                assert torch.equal(d, want), (tile, groups, sms)
