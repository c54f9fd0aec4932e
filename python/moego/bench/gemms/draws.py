"""Seeded sizes for GEMMs and their groups."""

import math
import random

from moego.bench.gemms.problem import Groups


def draw_size(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Every doubling is as likely as the next."""
    return multiple * round(least * math.pow(most / least, draw.random()) / multiple)


def draw_groups(count: int, mean: int, skewed: bool = False) -> Groups:
    """Their sizes are within 30% of the mean, or else fall as 1, 1/2, 1/3 and so on."""
    draw = random.Random(count * mean)
    shares = [1 / rank if skewed else draw.uniform(0.7, 1.3) for rank in range(1, count + 1)]
    return Groups([max(1, int(mean * share * (count / sum(shares) if skewed else 1))) for share in shares], mean)
