"""Brings a job's ranks to one store, and settles the address that each rank's lanes listen on.

No rank can tell by itself which of its addresses the others reach. So they try rank 0's addresses
together, one at a time, and keep the first where connections succeed.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from ascwfbp.base.deadlines import within
from ascwfbp.base.errors import name_ranks
from ascwfbp.compat.versions import torch_is_at_least
from ascwfbp.lanes import interface as host
from ascwfbp.lanes.rendezvous import accepts
from ascwfbp.lanes.world import World

SAME_ORDER = "Every rank must build its optimizers, and call broadcasts, in the same order."
QUICK_SECONDS = 2.0  # TCP repeats a lost first packet after 1 s.
PATIENT_SECONDS = 10.0


class Meeting(NamedTuple):
    store: dist.Store
    second: dist.Store  # Another connection to it, since one that waits for a key blocks the rest.
    interface: str
    address: str


class MeetingError(Exception):
    """Its text says why the ranks did not meet, and the fix."""


class Attempt(NamedTuple):
    address: str  # Rank 0's. Each other rank takes its own from the route to it.
    by_name: bool = False  # Or, as DDP does, from its host's name.
    patient: bool = False  # Waits longer, and only rank 0 has to accept connections.


def meet(world: World, timeout: float, interface: str | None) -> Meeting:
    """Start a store on rank 0, listening on the job's interface alone, and bring all to it."""
    search = _Search(world, timeout, host.allowed_addresses(interface))
    for attempt in search.attempts():
        if meeting := search.make(attempt):
            return meeting
    raise MeetingError(search.failure())


class _Search:
    """Every rank runs the same sequence of attempts, since each depends only on what all know."""

    def __init__(self, world: World, timeout: float, allowed: dict[str, str]) -> None:
        self._world, self._timeout, self._allowed = world, timeout, allowed
        self._rounds = 0
        self._hosts: list[str] = []
        self._failed: dict[str, list[int]] = {}

    def attempts(self) -> Iterator[Attempt]:
        loopback = next(filter(host.is_loopback, self._allowed), "")
        self._hosts, loopbacks = self._gather(host.host_identity(), loopback)
        if len(set(self._hosts)) == 1 and all(loopbacks):
            yield Attempt(loopbacks[0], patient=True)
        # On rank 0's own host, MASTER_ADDR may be localhost. The others know better.
        (masters,) = self._gather(host.look_up(os.environ.get("MASTER_ADDR", "")))
        offered, named = [], []
        if self._world.rank == 0:
            known = dict.fromkeys(address for found in masters for address in found)
            offered = host.by_preference(self._allowed, list(known))
            named = [address for address in self._by_name() if address in offered]
        offers, names = self._gather(offered, named)
        yield from map(Attempt, offers[0])
        yield from (Attempt(address, by_name=True) for address in (names[0] or offers[0])[:1])
        yield from (Attempt(address, patient=True) for address in offers[0])

    def make(self, attempt: Attempt) -> Meeting | None:
        """Each rank listens on its address, and connects to rank 0's and to the next host's."""
        rank, store = self._world.rank, None
        with contextlib.ExitStack() as stack:
            address, port = self._own_address(attempt), 0
            if address and (listener := _listen(address)):
                port = stack.enter_context(listener).getsockname()[1]
                store = self._serve(listener) if rank == 0 else None
            addresses, ports = self._gather(address, port)
            fine = [bool(port) for port in ports]
            if all(fine):
                seconds = PATIENT_SECONDS if attempt.patient else QUICK_SECONDS
                seconds = min(seconds, self._timeout / 3)
                peers = {0} if attempt.patient else {0, self._next_host()}
                reached = all(accepts(addresses[at], ports[at], seconds) for at in peers - {rank})
                (fine,) = self._gather(reached)
        if not all(fine):
            self._failed[attempt.address] = [other for other, ok in enumerate(fine) if not ok]
            return None
        store = store or self._join(addresses[0], ports[0])
        return Meeting(store, self._join(addresses[0], ports[0]), self._allowed[address], address)

    def failure(self) -> str:
        tried = [f"{address} failed for {name_ranks(at)}" for address, at in self._failed.items()]
        fact = f"Of rank 0's addresses, {'; '.join(tried)}"
        return (
            "The ranks cannot reach each other. "
            f"{fact if tried else 'Rank 0 may use no address that other hosts can reach'}. "
            f"On {socket.gethostname()}, this rank may use {host.describe(self._allowed)}. Set "
            "interface= or GLOO_SOCKET_IFNAME on each host to a network that joins them all, and "
            "let its firewall accept their TCP connections on any port."
        )

    def _own_address(self, attempt: Attempt) -> str:
        """Empty if this rank has none that suits. Gloo cannot mix IPv4 and IPv6."""
        target = attempt.address
        if self._hosts[self._world.rank] == self._hosts[0]:
            if target in self._allowed:
                return target
        elif target in self._allowed:  # Such as a container bridge, which every host has.
            return ""
        choices = [] if attempt.by_name else [host.source_address(target)]
        if attempt.by_name or attempt.patient:
            choices += [*self._by_name(), *host.by_preference(self._allowed, [])]
        suitable = (choice for choice in choices if host.family(choice) == host.family(target))
        return next((choice for choice in suitable if choice in self._allowed), "")

    def _by_name(self) -> list[str]:
        found = host.look_up(socket.gethostname())
        return [address for address in found if not host.is_loopback(address)]

    def _next_host(self) -> int:
        """Its first rank. The last host's next is the first."""
        hosts = list(dict.fromkeys(self._hosts))
        following = hosts[(hosts.index(self._hosts[self._world.rank]) + 1) % len(hosts)]
        return self._hosts.index(following)

    def _serve(self, listener: socket.socket) -> dist.Store:
        address, port = listener.getsockname()[:2]
        return dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=self._timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=torch_is_at_least("2.13"),  # Older ones may refuse a ready socket.
        )

    def _join(self, address: str, port: int) -> dist.Store:
        patience = timedelta(seconds=self._timeout)
        try:
            return within(self._timeout, lambda: dist.TCPStore(address, port, timeout=patience))
        except (TimeoutError, RuntimeError) as error:
            raise MeetingError(f"Rank 0 has ended, or is frozen, at {address} ({error}).") from None

    def _gather(self, *values: Any) -> list[list[Any]]:
        """For each value, a list of all ranks'."""
        self._rounds += 1
        try:
            lines = self._world.gather(json.dumps([self._rounds, *values]), self._timeout)
        except TimeoutError as error:
            raise MeetingError(f"{error}. {SAME_ORDER}") from None
        except ConnectionError as error:
            raise MeetingError(str(error)) from None
        rows = [json.loads(line) for line in lines]
        if others := [rank for rank, row in enumerate(rows) if row[0] != self._rounds]:
            raise MeetingError(f"Connecting began anew on {name_ranks(others)}. {SAME_ORDER}")
        return [list(column) for column in zip(*rows, strict=True)][1:]


def _listen(address: str) -> socket.socket | None:
    try:
        return socket.create_server((address, 0), family=host.family(address), backlog=4096)
    except OSError:  # Such as an IPv6 address that is still being checked for duplicates.
        return None
