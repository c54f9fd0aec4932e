"""The errors that a program may want to tell apart from a mistake in its arguments."""

from collections.abc import Iterable


class MissingRanksError(RuntimeError):
    """A call gave up waiting for `ranks`. `dead` has those of them whose processes are known to have ended."""

    def __init__(self, message: str, ranks: Iterable[int] = (), dead: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks, self.dead = tuple(ranks), tuple(dead)
