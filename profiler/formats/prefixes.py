"""Takes off what launchers add to a job's lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:\s{0,20}(?:
        [^<\#]{0,80}<std(?:out|err)>:              # mpirun --tag-output, horovodrun
      | \[[^\]]{1,120}\]:?                         # MPICH, Intel MPI, torchrun, kubectl
      | \d{4}-\d\d-\d\d[T\ ][\d:.,]{8,20}\S{0,6}   # a timestamp
      | [\w.-]{1,64}(?::(?=[\s\#]|$)|\ {1,20}\|)   # srun --label, pdsh, docker compose
    )){0,4}""",
    re.VERBOSE,
)
_TAG = re.compile(
    r"(?:[a-z]{3} [a-z]{3} +\d\d? [\d:]{8} \d{4})?((?:\[[\d,]{1,20}\])?<std(?:out|err)>:)",
    re.IGNORECASE,
)
_LONGEST = 2000


def clean(raw: str) -> tuple[str, bool]:
    """A line without colours and launchers' prefixes, and whether it had a prefix."""
    text = _COLOUR.sub("", raw).lstrip("\ufeff")
    prefix = _PREFIX.match(text)
    start = prefix.end() if prefix else 0
    return text[start:].strip(), start > 0


def untangled(lines: Sequence[str]) -> Iterator[tuple[int, str, bool]]:
    """Each line as its rank wrote it: where it begins, its text, and whether it has an end.

    mpirun tags every piece that a rank flushes, and other ranks' pieces may come between them.
    """
    begun: dict[str, tuple[int, str]] = {}
    for number, raw in enumerate(lines, start=1):
        lead, *rest = _TAG.split(raw[:_LONGEST]) if ">:" in raw else [raw[:_LONGEST]]
        for tag, piece in zip(rest[::2], rest[1::2], strict=True):
            first, text = begun.get(tag, (number, lead + tag))
            begun[tag] = first, (text + piece)[:_LONGEST]
        first, text = begun.pop(rest[-2]) if rest else (number, lead)
        yield first, text, raw.endswith("\n")
    for first, text in begun.values():
        yield first, text, False
