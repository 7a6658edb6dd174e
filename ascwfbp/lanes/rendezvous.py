"""Gathers a message from every rank through the launcher's store.

That store outlives restarted ranks, with all that they wrote, and nothing counts restarts alike on
every host. So rank 0 posts a call with a random token, ranks reply to that token, and rank 0
posts the replies. A rank accepts only a list that holds its own, equally random, reply.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ascwfbp.base.deadlines import poll, within
from ascwfbp.base.errors import name_ranks
from ascwfbp.compat.launchers import number, under_torchrun

ANSWER_SECONDS, READ_SECONDS = 1.0, 5.0
_stores: dict[tuple[str, int], dist.Store] = {}
_met: set[str] = set()  # The groups whose other ranks this process has met once.


def reach_store(rank: int, seconds: float) -> dist.Store:
    """The store at MASTER_ADDR. No default group is made, so the script may still make its own."""
    host, port = os.environ.get("MASTER_ADDR"), number("MASTER_PORT")
    if not host or not port or port >= 2**16:
        raise ValueError(
            f"WORLD_SIZE is {os.environ.get('WORLD_SIZE')}, but MASTER_ADDR is {host!r} and "
            f"MASTER_PORT is {port}. Set them to rank 0's host and a free port, or use torchrun."
        )
    if (host, port) in _stores:
        return _stores[host, port]
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    # torch's own attempts to connect go on past their timeout.
    if not (serves or poll(lambda: accepts(host, port, min(seconds, 5), pause=0.1), seconds)):
        raise ConnectionError(
            f"No word from rank 0: nothing listened at MASTER_ADDR={host}, MASTER_PORT={port} "
            f"within timeout={seconds:g} s. Check that rank 0 has started, and is there."
        )
    try:
        store = _stores[host, port] = within(
            seconds,
            lambda: dist.TCPStore(
                host,
                port,
                is_master=serves,
                timeout=timedelta(seconds=seconds),
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
            ),
        )
    except (TimeoutError, RuntimeError) as error:
        raise ConnectionError(
            f"The store at MASTER_ADDR={host}, MASTER_PORT={port} failed ({_brief(error)}). Check "
            "that this is rank 0's host, and that nothing else uses the port."
        ) from None
    return store


def accepts(host: str, port: int, seconds: float, pause: float = 0) -> bool:
    """Whether a connection can be made. A failure takes at least `pause` seconds."""
    try:
        # The socket's timeout does not cover looking up the name.
        within(
            seconds + ANSWER_SECONDS,
            lambda: socket.create_connection((host, port), seconds).close(),
        )
    except OSError:
        time.sleep(pause)
        return False
    return True


def gather(
    store: dist.Store, rank: int, size: int, message: str, seconds: float, group: str = ""
) -> list[str]:
    """See `World.gather`. `group` names some of the job's ranks, if it is among those alone."""
    turn = _Turn(dist.PrefixStore(f"ascwfbp{group}", store), rank, size, message, group not in _met)
    step: Callable[[], bool] = turn.collect if rank == 0 else turn.reply
    deadline = time.monotonic() + seconds
    try:  # A store blocks while its server is frozen, and raises once that is gone.
        poll(lambda: within(max(deadline - time.monotonic(), 0) + ANSWER_SECONDS, step), seconds)
    except (TimeoutError, RuntimeError) as error:
        if turn.absent in ([], [0]):  # Otherwise rank 0 only gave up first.
            raise ConnectionError(
                f"Rank 0 has ended, is frozen or cannot be reached ({_brief(error)})."
            ) from None
    if not turn.messages:
        raise TimeoutError(f"No word from {name_ranks(turn.absent)}")
    _met.add(group)
    if rank == 0:  # It may serve the store, and may end on what it has just learnt.
        with contextlib.suppress(TimeoutError, RuntimeError):
            poll(lambda: within(ANSWER_SECONDS, turn.all_have_read), min(seconds, READ_SECONDS))
    return turn.messages


class _Turn:
    """One gathering. `collect` and `reply` do what can be done now, and say if it is complete."""

    def __init__(self, store: dist.Store, rank: int, size: int, message: str, is_new: bool) -> None:
        self._store, self._rank, self._is_new = store, rank, is_new
        self._token = secrets.token_hex(8)
        self._mine = [self._token, message]
        self._replies = {0: self._mine}
        self._call = ""  # The token of the last call that this rank saw.
        self.absent = list(range(1, size)) if rank == 0 else [0]
        self.messages: list[str] = []

    def collect(self) -> bool:
        for other in self.absent:
            call, newcomer, reply = self._read(f"reply/{other}") or ("", False, [])
            if call == self._token:
                _refuse_restarted(other, newcomer and not self._is_new)
                self._replies[other] = reply
        absent = [other for other in self.absent if other not in self._replies]
        if not absent:
            replies = [self._replies[rank] for rank in sorted(self._replies)]
            self._store.set(f"replies/{self._token}", json.dumps(replies))
            self.messages = [message for _, message in replies]
        elif absent != self.absent or not self._call:
            self._store.set("call", json.dumps([self._token, self._is_new, absent]))
        self._call, self.absent = self._token, absent
        return not absent

    def reply(self) -> bool:
        # Read first: rank 0 posts the replies to one call before it posts the next.
        call, newcomer, absent = self._read("call") or ("", False, [])
        if self._call and (replies := self._read(f"replies/{self._call}")):
            if replies[self._rank : self._rank + 1] == [self._mine]:
                self.messages = [message for _, message in replies]
                self._store.set(f"read/{self._rank}", self._call)
                return True
            self._call = ""
        if not call or self._store.check([f"replies/{call}"]):
            self.absent = [0]
        elif call != self._call:
            _refuse_restarted(0, newcomer and not self._is_new)
            self._store.set(f"reply/{self._rank}", json.dumps([call, self._is_new, self._mine]))
            self._call = call
        else:  # A rank 0 that is still there has taken this rank off its list.
            self.absent = [0] if self._rank in absent else absent
        return False

    def all_have_read(self) -> bool:
        keys = [f"read/{rank}" for rank in self._replies if rank]
        if not keys:
            return True
        return self._store.check(keys) and set(self._store.multi_get(keys)) == {self._call.encode()}

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None


def _refuse_restarted(rank: int, alone_is_new: bool) -> None:
    """With its static rendezvous, torchrun restarts a host's ranks only once they fail too."""
    if alone_is_new and under_torchrun():
        raise ConnectionError(
            f"torchrun has restarted rank {rank}, so this rank must start again too. Give every "
            "torchrun the same --max-restarts."
        )


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
