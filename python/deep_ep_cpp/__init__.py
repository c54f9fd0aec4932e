"""DeepEP 1's name for `deep_ep._C`."""

from deep_ep._C import *  # noqa: F403
