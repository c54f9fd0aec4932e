"""The tiles that sweep.py tries beside the catalogue's, for each format."""

from itertools import product

NO_MULTICAST, MULTICAST_A, MULTICAST_B, MULTICAST_EITHER = range(4)  # gemm.Multicast

WIDE = {"SplitsColumns": True}
BORROWS = {"BorrowsStage": True}
AHEAD = {"WaitsAhead": True, "ScalesAhead": True}
PAIRS = {"PairsLowTiles": True}


def tile(rows, columns, multicast=NO_MULTICAST, **options):
    """With as many stages as fit."""
    usual = {"Stages": 32, "StageBlocks": 1, "StagedStore": True}
    return {"Rows": rows, "Columns": columns, "Multicast": multicast, **usual, **options}


def block_scale_tiles():
    # Each option alone and all together, on the catalogue's largest tile.
    for options in {"WaitsAhead": True}, {"ScalesAhead": True}, BORROWS, AHEAD, AHEAD | BORROWS:
        yield tile(256, 128, MULTICAST_A, **options)
    yield tile(256, 128, MULTICAST_A, **AHEAD, **BORROWS, **PAIRS)
    yield tile(256, 128, NO_MULTICAST, **AHEAD, **BORROWS)

    yield tile(128, 256, MULTICAST_B, **WIDE)
    yield tile(128, 256, MULTICAST_EITHER, **WIDE, **AHEAD)
    yield tile(128, 256, MULTICAST_EITHER, **WIDE, **BORROWS, **PAIRS, ScalesAhead=True)
    for multicast in NO_MULTICAST, MULTICAST_A, MULTICAST_B, MULTICAST_EITHER:
        yield tile(128, 256, multicast, **WIDE, **AHEAD, **BORROWS)
    for multicast, width in product((NO_MULTICAST, MULTICAST_EITHER), (0, 64, 128)):
        yield tile(128, 256, multicast, **WIDE, **AHEAD, **BORROWS, **PAIRS, RegisterWidth=width)

    yield tile(128, 192, MULTICAST_B)
    for multicast in NO_MULTICAST, MULTICAST_B, MULTICAST_EITHER:
        yield tile(128, 192, multicast, **AHEAD, **BORROWS)

    # For one or two waves, where the width decides how many SMs have work.
    for columns, multicast in product((64, 80, 96, 112, 128, 144, 160), (NO_MULTICAST, MULTICAST_EITHER)):
        yield tile(128, columns, multicast, **AHEAD)
    for columns, multicast in product((32, 48, 64), (MULTICAST_A, MULTICAST_B)):
        yield tile(128, columns, multicast, StageBlocks=2)
    for multicast in NO_MULTICAST, MULTICAST_B:
        yield tile(64, 128, multicast, StageBlocks=2)
        yield tile(64, 256, multicast, **WIDE, WaitsAhead=True)


def row_scale_tiles():
    for multicast in MULTICAST_A, MULTICAST_B:
        yield tile(128, 128, multicast)
    large = [tile(128, 128, multicast, **BORROWS) for multicast in (NO_MULTICAST, MULTICAST_B)]
    large += [tile(256, columns, MULTICAST_A, **BORROWS, WaitsAhead=True) for columns in (64, 80, 96)]
    yield from large
    for each, groups in product(large, (13, 32)):  # 13 groups' maps fit in 4 KB of parameters
        yield {**each, "GroupMaps": groups}


def bf16_tiles():
    for columns, multicast in product((192, 256), (MULTICAST_A, MULTICAST_B, MULTICAST_EITHER)):
        yield tile(128, columns, multicast, **BORROWS)
    yield tile(128, 256, MULTICAST_EITHER)
    yield tile(128, 256, MULTICAST_EITHER, **BORROWS, **PAIRS)
    yield tile(128, 128, MULTICAST_B, **BORROWS)
    yield tile(256, 128, MULTICAST_A, **BORROWS)
    yield tile(128, 256, MULTICAST_B, StagedStore=False)


def candidates(fp8=True, b_row_scales=False):
    return list(bf16_tiles() if not fp8 else row_scale_tiles() if b_row_scales else block_scale_tiles())
