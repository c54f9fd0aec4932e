"""The links between ranks that have failed while a buffer is built, and how the user hears of them."""

import contextlib
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator

from moego.errors import MissingRanksError

MOST_DESCRIBED = 4  # causes in one message
BUILDER_STACK_LEVEL = 4  # the caller of a buffer's constructor, from `Links.warn`


class Links:
    def __init__(self, sites: str) -> None:
        self.sites = sites  # a JSON list of `topology.Site`
        self._causes: dict[tuple[int, int], str] = {}  # by the writer and the memory's owner

    def add_failures(self, reports: list[str]) -> bool:
        """Takes each rank's JSON list of `topology.FailedLink`, and says whether there were any."""
        found = [json.loads(report) or [] for report in reports]
        if not any(found):
            return False
        sites = json.loads(self.sites)
        for rank, (site, failures) in enumerate(zip(sites, found, strict=True)):
            site["FailedLinks"] = (site["FailedLinks"] or []) + failures
            for failure in failures:
                link = failure["Writer"], failure["Owner"]
                if rank == failure["Writer"] or link not in self._causes:  # the owner only knows that nothing came
                    self._causes[link] = failure["Cause"]
        self.sites = json.dumps(sites)
        return True

    def warn(self, rank: int, transport: str) -> None:
        if own := {link: cause for link, cause in self._causes.items() if rank in link}:
            message = f"some ranks of one host will use {transport}, which is slower, because {_describe(own)}"
            warnings.warn(message, UserWarning, stacklevel=BUILDER_STACK_LEVEL)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """A build that fails after a link has, as for want of another transport, also names that link."""
        try:
            yield
        except Exception as error:
            if not self._causes:
                raise
            message = f"{error}. Before that, {_describe(self._causes)}"
            if isinstance(error, MissingRanksError):
                raise MissingRanksError(message, error.ranks, error.dead) from error
            raise RuntimeError(message) from error


def _describe(causes: dict[tuple[int, int], str]) -> str:
    writers = defaultdict(list)
    for (writer, owner), cause in sorted(causes.items()):
        writers[owner, cause].append(writer)
    parts = [
        f"ranks {ranks} could not write to the memory of rank {owner} ({cause})"
        for (owner, cause), ranks in list(writers.items())[:MOST_DESCRIBED]
    ]
    return "; ".join(parts) + ("; and more links failed" if len(writers) > MOST_DESCRIBED else "")
