"""How ranks exchange Python values while they build something together, with a deadline and with Ctrl-C answered.

A group's own collectives cannot serve: they do not say who is absent, and one that is abandoned spoils the group.
"""

import abc
import contextlib
import json
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego.errors import MissingRanksError

LEAST_WAIT_SECONDS = 10  # whatever the timeout, which is meant for calls that take microseconds
LONGEST_WAIT_SECONDS = 1e9  # a lock can wait for little more
COUNTING_SECONDS = 1  # between looks at who is absent, which is all there is to report if the store fails
PARTING_SECONDS = 1
STOPPING_SECONDS = 2  # for the store to hear that this rank has given up
UNUSED_TAG = 2**31 - 28525
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2e-4, 0.05


class Entry(NamedTuple):
    """One rank's part of a gather."""

    purpose: str
    step: int  # how many gathers of this build came before
    value: Any


class Absent(Exception):
    def __init__(self, ranks: Sequence[int], why: str) -> None:
        self.ranks, self.why = ranks, why


def _pauses() -> Iterator[float]:
    seconds = FIRST_PAUSE_SECONDS
    while True:
        yield seconds
        seconds = min(1.5 * seconds, LONGEST_PAUSE_SECONDS)


def _in_thread(work: Callable[[], Any]) -> "Future[Any]":
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="moego-gather", daemon=True).start()
    return outcome


class Gather(abc.ABC):
    """Makes the gathers of one build. Calling it with this rank's value returns every rank's."""

    def __init__(self, channel: Any, rank: int, ranks: int, purpose: str, timeouts: tuple[float, float]) -> None:
        """`timeouts` are the seconds for the first gather, and for each later one."""
        self._channel, self.rank, self.ranks = channel, rank, ranks
        self._arrival_seconds, self.step_seconds = timeouts
        self._peers = [peer for peer in range(ranks) if peer != rank]
        self._purpose, self._step = purpose, 0

    def __call__(self, value: Any, least_seconds: float = 0) -> list[Any]:
        if not self._peers:
            return [value]
        timeout = self.step_seconds if self._step else self._arrival_seconds
        seconds = min(max(timeout, least_seconds, LEAST_WAIT_SECONDS), LONGEST_WAIT_SECONDS)
        try:
            values = self._gather(value, seconds)
        except Absent as absent:
            message = f"could not build the {self._purpose}: ranks {list(absent.ranks)} {absent.why}"
            raise MissingRanksError(message, absent.ranks) from absent.__cause__
        self._step += 1
        return values

    @abc.abstractmethod
    def _gather(self, value: Any, seconds: float) -> list[Any]: ...


class _RepeatableGather(Gather):
    """One that can be abandoned and then tried again, so it checks that the ranks are at the same step."""

    def _gather(self, value: Any, seconds: float) -> list[Any]:
        own = Entry(self._purpose, self._step, value)
        entries = self._exchange(own, seconds)
        while self._step == 0 and any(entry.step for entry in entries):  # peers in a build that this rank had left
            entries = self._exchange(own, seconds)
        if restarted := [rank for rank, entry in enumerate(entries) if entry.step != self._step]:
            raise Absent(restarted, "have left this build for another")
        for rank, entry in enumerate(entries):
            if entry.purpose != self._purpose:
                raise RuntimeError(
                    f"rank {rank} is building a {entry.purpose} and this rank a {self._purpose}, "
                    "but all ranks must build the same things in the same order"
                )
        return [entry.value for entry in entries]

    @abc.abstractmethod
    def _exchange(self, own: Entry, seconds: float) -> list[Entry]: ...


def _late(seconds: float) -> str:
    return f"did not answer within {seconds:g} s"


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def _has_ended(group: dist.ProcessGroup, peer: int) -> bool:
    """Only gloo can tell: it refuses a receive on a closed connection. Nothing is ever sent with this tag."""
    try:
        for backend in backends_of(group):
            if isinstance(backend, dist.ProcessGroupGloo):
                backend.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG)  # type: ignore[attr-defined]
    except RuntimeError:
        return True
    return False


class _Round:
    """One gather in a store. Each rank sets a key. The first to see them all, or to give up, sets the decision."""

    COMPLETE = b"complete"  # any other decision is the arguments of `Absent`, in JSON

    def __init__(self, group: dist.ProcessGroup, rank: int, ranks: int) -> None:
        self._group, self._group_store, self._rank, self._ranks = group, group.get_group_store(), rank, ranks
        self._keys = [str(rank) for rank in range(ranks)]
        self.absent = [peer for peer in range(ranks) if peer != rank]  # as last seen
        self.reason_to_stop: str | None = None

    def run(self, own: Entry) -> list[Entry]:
        store = self._join(skips_failed=own.step == 0)
        store.set(str(self._rank), pickle.dumps(own))  # type: ignore[arg-type]
        decision = self._await_decision(store)
        if decision != self.COMPLETE:
            ranks, why = json.loads(decision)
            raise Absent(ranks, why)
        entries = [pickle.loads(entry) for entry in store.multi_get(self._keys)]
        with contextlib.suppress(dist.DistError):
            self._part(store)
        return entries

    def _join(self, skips_failed: bool) -> dist.Store:
        """A new build skips the rounds that failed without this rank, which brings its count up to the others'."""
        while True:
            number = self._group_store.add(f"moego/gathers/count/{self._rank}", 1)
            store = dist.PrefixStore(f"moego/gathers/{number}", self._group_store)
            if not (skips_failed and store.check(["decision"])):
                return store

    def _await_decision(self, store: dist.Store) -> bytes:
        next_count, pauses = time.monotonic() + COUNTING_SECONDS, _pauses()
        while not store.check(["decision"]):
            if store.check(self._keys):
                return store.compare_set("decision", "", self.COMPLETE.decode())
            reason = self.reason_to_stop
            if reason or time.monotonic() > next_count:  # seldom, so that a large group does not swamp the store
                self.absent = [peer for peer in self.absent if not store.check([str(peer)])]
                next_count = time.monotonic() + COUNTING_SECONDS
                if ended := [peer for peer in self.absent if _has_ended(self._group, peer)]:
                    why = "did not answer, because their processes have ended or have left the group"
                    return store.compare_set("decision", "", json.dumps([ended, why]))
            if reason and self.absent:
                return store.compare_set("decision", "", json.dumps([self.absent, reason]))
            time.sleep(next(pauses))
        return store.get("decision")

    def _part(self, store: dist.Store) -> None:
        """Rank 0 usually hosts the store, and may be about to exit, so it lets the others finish reading."""
        if store.add("readers", 1) == self._ranks:
            store.set("read", "")
        deadline, pauses = time.monotonic() + PARTING_SECONDS, _pauses()
        while self._rank == 0 and not store.check(["read"]) and time.monotonic() < deadline:
            time.sleep(next(pauses))


class StoreGather(_RepeatableGather):
    """Through a process group's store. A thread makes the requests, since the store's host may be what stalls."""

    def _exchange(self, own: Entry, seconds: float) -> list[Entry]:
        current = _Round(self._channel, self.rank, self.ranks)
        outcome = _in_thread(lambda: current.run(own))
        reason = f"had not answered when rank {self.rank} was interrupted"
        try:
            wait([outcome], seconds)
            reason = _late(seconds)
        finally:
            current.reason_to_stop = reason
            wait([outcome], STOPPING_SECONDS)
        if not outcome.done():
            raise Absent(current.absent or self._peers, f"{reason}, nor did the group's store")
        try:
            entries: list[Entry] = outcome.result()
        except dist.DistError as error:
            raise Absent(current.absent or self._peers, "had not answered when the group's store failed") from error
        return entries


class _Mailbox:
    """What a communicator has received and not used yet, and its sends that may not have ended."""

    def __init__(self) -> None:
        self.received: defaultdict[int, deque[Entry]] = defaultdict(deque)
        self.sends: list[Any] = []


_mailboxes: defaultdict[int, _Mailbox] = defaultdict(_Mailbox)  # by MPI's handle


class MessageGather(_RepeatableGather):
    """Through an mpi4py communicator's messages. A rank that gives up sends None, which takes back its last entry."""

    TAG = 28525  # every MPI allows tags up to 32767

    def _exchange(self, own: Entry, seconds: float) -> list[Entry]:
        mailbox, deadline = _mailboxes[self._channel.py2f()], time.monotonic() + seconds
        unseen, pauses = self._peers, _pauses()
        self._send(mailbox, own)
        try:
            while (absent := self._poll(mailbox)) or mailbox.sends:
                unseen = [peer for peer in unseen if peer in absent]  # a peer that has given up first is not to blame
                if time.monotonic() > deadline:
                    raise Absent(unseen or absent or self._peers, _late(seconds))
                time.sleep(next(pauses))
        except BaseException:
            self._send(mailbox, None)
            raise
        return [own if rank == self.rank else mailbox.received[rank].popleft() for rank in range(self.ranks)]

    def _send(self, mailbox: _Mailbox, message: Entry | None) -> None:
        mailbox.sends += [self._channel.isend(message, dest=peer, tag=self.TAG) for peer in self._peers]

    def _poll(self, mailbox: _Mailbox) -> list[int]:
        """Returns the peers whose entries have not come."""
        mailbox.sends = [request for request in mailbox.sends if not request.Test()]
        for peer in self._peers:
            entries = mailbox.received[peer]
            while self._channel.iprobe(source=peer, tag=self.TAG):
                message = self._channel.recv(source=peer, tag=self.TAG)
                if message is not None:
                    entries.append(message)
                elif entries:
                    entries.pop()
        return [peer for peer in self._peers if not mailbox.received[peer]]


class CollectiveGather(Gather):
    """The last resort: an all-gather function. It cannot tell who is absent, and is left running."""

    def _gather(self, value: Any, seconds: float) -> list[Any]:
        outcome = _in_thread(lambda: self._channel(value))
        if not wait([outcome], seconds).done:
            raise Absent(self._peers, f"or some of them {_late(seconds)}")
        return list(outcome.result())
