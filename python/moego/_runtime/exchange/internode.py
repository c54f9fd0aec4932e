"""Serves a call's requests for memory and for transfers between islands."""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from moego._runtime.constants import NEEDS_STAGING
from moego._runtime.core import core, open_transports
from moego._runtime.exchange.communicator import LONGEST_TIMEOUT_SECONDS, Communicator, Limits
from moego._runtime.exchange.endings import SHUTDOWN_SECONDS, endings
from moego._runtime.exchange.streams import on_stream
from moego._runtime.outputs import Outputs, allocate

WATCH_SECONDS = 0.1
POLL_SECONDS = 1e-4
LEAST_CONNECTING_SECONDS = 10
LEAST_NCCL_CONNECTING_SECONDS = 60


class Transfer(NamedTuple):
    """An all-to-all, with the bytes that go to each rank and come from each."""

    send_buffer: torch.Tensor
    receive_buffer: torch.Tensor
    send: list[int]
    receive: list[int]
    skip: Sequence[int]  # where each peer has a communicator of its own: those to leave out


class InternodeTransport:
    """Has one communicator for all the ranks."""

    GLOO_TIMEOUTS = 1

    def __init__(
        self,
        buffer_id: int,
        store: dist.Store,
        membership: tuple[int, int],
        header_bytes: int,
        device: torch.device,
        connecting_seconds: float,
        limits: Limits,
    ) -> None:
        # Not the communication stream, which may have the rings that a transfer is to overlap.
        side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.name = "NCCL" if side else "gloo"
        self.stream = side  # of the current call
        self.served = 0  # the number of the last transfer that has ended
        # By the peer's rank. The key of a communicator among all the ranks is this rank.
        self.communicators: dict[int, Communicator] = {}
        (self._rank, self._ranks), self._store = membership, store
        self._id, self._side, self._device = buffer_id, side, device
        self._staging: list[Outputs] = []  # of the current call
        self._started: int | None = 0  # the number of the last transfer, or None while one is being started
        self._next_watch = 0.0
        self._closing, self._closed = threading.Event(), threading.Event()

        # Neither backend's connecting can be interrupted, so it too is left to the thread.
        connected: Future[None] = Future()
        arguments = [self], connected, header_bytes, limits
        least_seconds = LEAST_NCCL_CONNECTING_SECONDS if side else LEAST_CONNECTING_SECONDS
        seconds = min(max(connecting_seconds, least_seconds), LONGEST_TIMEOUT_SECONDS)
        try:
            open_transports.add(buffer_id)
            threading.Thread(target=self._watch_and_drop, args=arguments, name="moego-transport", daemon=True).start()
            if not wait([connected], seconds).done:
                raise RuntimeError(f"{self.name} has not connected the ranks within {seconds:g} s")
            connected.result()
        except BaseException:
            self._closing.set()
            for communicator in list(self.communicators.values()):
                communicator.abort()
            open_transports.discard(buffer_id)
            raise

    def serve(self, need: int) -> Outputs:
        """Returns the staging, if that is the need. A failure is left for the call to raise."""
        number, on_side_stream, of_headers, send, receive, send_at, receive_at, skip = core.FastRequestedTransfer(
            self._id
        )
        try:
            with on_stream(self._side if on_side_stream else self.stream):
                if need == NEEDS_STAGING:
                    self._staging.append(allocate(core.FastRequestedTensors(self._id), self._device))
                    return self._staging[-1]
                if self._started is None:
                    raise RuntimeError("a call was interrupted while it started a transfer")
                if self._started != number:
                    memory = self._headers if of_headers else self._staging[-1]["staging"]
                    send_buffer = memory[send_at : send_at + sum(send)]
                    receive_buffer = memory[receive_at : receive_at + sum(receive)]
                    self._started = None
                    self._start_transfer(Transfer(send_buffer, receive_buffer, list(send), list(receive), skip))
                    self._started = number
            self._finish_transfer()
            self.served = number
        except (RuntimeError, MemoryError) as error:
            core.Abort(self._id, str(error))
        return {}

    def release_staging(self) -> None:
        self._staging = []

    def close(self) -> None:
        """Follows the end of the buffer's work. It gives the last transfer a moment to leave this host."""
        self._closing.set()
        self._closed.wait(SHUTDOWN_SECONDS)

    def _members(self) -> dict[int, list[int]]:
        return {self._rank: list(range(self._ranks))}

    def _start_transfer(self, transfer: Transfer) -> None:
        self.communicators[self._rank].start(
            transfer.send_buffer, transfer.receive_buffer, transfer.send, transfer.receive
        )

    def _finish_transfer(self) -> None:
        """Polls, so that Ctrl-C is answered. The transfer then carries on, and the next call finishes it."""
        communicator = self.communicators[self._rank]
        while communicator.is_awaited():
            self._pause()
        communicator.finish()

    def _pause(self) -> None:
        """Gloo's transfers are watched only while they are waited for, since only then is their end seen."""
        time.sleep(POLL_SECONDS)
        if time.monotonic() > self._next_watch:
            self._next_watch = time.monotonic() + WATCH_SECONDS
            self._watch()

    def _connect(self, header_bytes: int, limits: Limits) -> None:
        if self._side:
            torch.cuda.set_device(self._device)  # or this new thread would make a context on the first GPU
        # Waiting for a peer's address takes up a store's connection, which the group must still be able to use.
        self._store = self._store.clone()  # type: ignore[attr-defined]
        limits = limits._replace(timeout_seconds=limits.timeout_seconds * self.GLOO_TIMEOUTS)
        with on_stream(self._side):
            headers = torch.zeros(2, self._ranks * header_bytes, dtype=torch.uint8, device=self._device)
            core.JoinIslands(self._id, None, headers)
            self._headers = headers.view(-1)
            for peer, members in self._members().items():
                place = dist.PrefixStore(f"{members[0]}-{members[-1]}", self._store)
                communicator = Communicator(place, self._rank, members, bool(self._side), limits)
                self.communicators[peer] = communicator
                sizes = [header_bytes] * len(members)
                # A first transfer makes the connections.
                communicator.start(headers[0, : sum(sizes)], headers[1, : sum(sizes)], sizes, sizes)
                communicator.finish()
        if self._side:
            self._side.synchronize()

    @staticmethod
    def _watch_and_drop(
        references: list["InternodeTransport"], connected: Future[None], header_bytes: int, limits: Limits
    ) -> None:
        """The thread may outlast the buffer, and is then the one that frees the transport's tensors and its store."""
        references[0]._run_watchdog(connected, header_bytes, limits)
        endings.drop(references)

    def _run_watchdog(self, connected: Future[None], header_bytes: int, limits: Limits) -> None:
        """Owns the communicators, so that neither exit nor `close` has to wait for them to end."""
        try:
            self._connect(header_bytes, limits)
        except Exception as error:
            connected.set_exception(error)
            return
        connected.set_result(None)
        while not self._closing.wait(WATCH_SECONDS) and (not self._side or self._watch()):
            pass
        open_transports.discard(self._id)
        if any(communicator.lingers() for communicator in self.communicators.values()):
            self._closed.set()
        for communicator in self.communicators.values():
            communicator.shut_down()
        self._closed.set()

    def _watch(self) -> bool:
        """Aborts the communicators that have stalled, and says whether the buffer is still open."""
        is_open, (aborts_all, dropped, slow) = core.FastCheckCommunicators(self._id)
        for peer, communicator in self.communicators.items():
            if aborts_all or peer in dropped:
                communicator.abort()
        self._note_slow_peers(slow)
        return is_open

    def _note_slow_peers(self, peers: Sequence[int]) -> None:
        pass


class PairwiseTransport(InternodeTransport):
    """Has a communicator to each peer, so that the others carry on when one fails."""

    GLOO_TIMEOUTS = 3  # the core gives up first
    _checking: threading.Thread | None = None

    def _members(self) -> dict[int, list[int]]:
        peers = [peer for peer in range(self._ranks) if peer != self._rank]
        self._streams = {peer: torch.cuda.Stream(self._device, priority=-1) for peer in peers if self._side}
        self._heartbeats: dict[int, int] = {}
        self._running: list[int] = []  # the peers of gloo's transfers
        return {peer: sorted((peer, self._rank)) for peer in peers}  # in this order no two ranks wait for each other

    def _start_transfer(self, transfer: Transfer) -> None:
        outgoing = transfer.send_buffer.split_with_sizes(transfer.send)
        incoming = transfer.receive_buffer.split_with_sizes(transfer.receive)
        incoming[self._rank].copy_(outgoing[self._rank])
        for stream in self._streams.values():  # one each, or a stalled communicator would hold up those behind it
            stream.wait_stream(torch.cuda.current_stream(self._device))
        for peer, communicator in self.communicators.items():
            send, receive = (
                [len(parts[peer]) * (end == peer) for end in sorted((peer, self._rank))]
                for parts in (outgoing, incoming)
            )
            try:
                with on_stream(self._streams.get(peer)):
                    if peer not in transfer.skip and transfer.send[peer] + transfer.receive[peer] > 0:
                        communicator.start(outgoing[peer], incoming[peer], send, receive)
            except RuntimeError:
                core.DropCommunicator(self._id, peer)
            if self._side:
                core.EndTransfer(self._id, self._streams[peer].cuda_stream, peer)
            else:
                self._running.append(peer)
        for stream in self._streams.values():
            torch.cuda.current_stream(self._device).wait_stream(stream)

    def _finish_transfer(self) -> None:
        while self._running:
            ended = [peer for peer in self._running if not self.communicators[peer].is_awaited()]
            for peer in ended:
                try:
                    self.communicators[peer].finish()
                except RuntimeError:
                    core.DropCommunicator(self._id, peer)
                core.EndTransfer(self._id, None, peer)
                self._running.remove(peer)
            if not ended:
                self._pause()

    def _note_slow_peers(self, peers: Sequence[int]) -> None:
        if not peers:
            self._heartbeats = {}
        elif not (self._checking and self._checking.is_alive()):
            # A thread, since the store's host may be the silent one.
            self._checking = endings.start(partial(self._check_heartbeats, peers))

    def _check_heartbeats(self, peers: Sequence[int]) -> None:
        """A rank that is kept waiting keeps counting in the store, so that others do not mask it for being late."""
        with contextlib.suppress(RuntimeError):
            self._store.add(f"heartbeats-{self._rank}", 1)
            for peer in peers:
                heartbeats = self._store.add(f"heartbeats-{peer}", 0)
                if self._heartbeats.setdefault(peer, heartbeats) != heartbeats:
                    core.FastExtendTimeout(self._id, peer)
