"""Finds benchmarks' tables in a job's output, among launchers' prefixes and debug lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ascwfbp.profiler.formats.table import Row
from ascwfbp.profiler.formats.text import MAX_TABLES, check_rows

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
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?|n/a|[-+]?(?:nan|inf)")
_END = re.compile(r"# ?(?:osu |benchmarking |out of bounds|avg bus|nthread|collective test)")
# NCCL can write its message into the middle of a row, with no space before the host's name.
_NCCL_DEBUG = re.compile(r"((?<= )sum)?[a-z][\w.-]{0,63}:\d+:\d+ \[-?\d+\] nccl .*")
_LONGEST = 2000


@dataclass(frozen=True)
class Line:
    """`text` is in lower case and has no prefix, and single spaces part its words."""

    number: int
    text: str
    as_typed: str
    prefixed: bool
    complete: bool


@dataclass
class Block:
    """A header of some tool, its rows, and the other lines since the table before it."""

    tool: str
    header: Line
    above: list[Line]
    body: list[Line] = field(default_factory=list)
    closed: bool = False

    def find(self, pattern: str) -> list[re.Match[str]]:
        """The matches in the lines above the header."""
        compiled = re.compile(pattern)
        return [match for line in self.above if (match := compiled.search(line.text))]

    def rows(self, titles: Sequence[str], wanted: Mapping[str, int]) -> list[Row]:
        """The cells at the wanted positions. A row that is cut short is an error."""
        rows: list[Row] = []
        decimals = 2 if wanted["seconds"] == len(titles) - 1 else 0  # As every tool prints a time.
        for line, words in self._joined(len(titles)):
            if len(words) < len(titles):
                raise ValueError(
                    f"line {line.number}: the row is cut short, with {len(words)} of "
                    f"{len(titles)} values: remove it, or run the benchmark again"
                )
            if words[len(titles) :] and _NUMBER.fullmatch(words[len(titles)]):
                raise ValueError(
                    f"line {line.number}: more values than the {len(titles)} columns that line "
                    f"{self.header.number} names"
                )
            if not line.complete and _decimals(words[-1]) < decimals:
                raise ValueError(
                    f"line {line.number}: the file ends in the middle of a number: remove the "
                    "row, or run the benchmark again"
                )
            rows.append(Row(line.number, {name: words[i] for name, i in wanted.items()}))
            check_rows(len(rows), line.number)
            decimals = min(decimals, _decimals(words[-1]))
        if not rows:
            raise ValueError(f"line {self.header.number}: no rows follow the header")
        return rows

    def _joined(self, width: int) -> Iterator[tuple[Line, list[str]]]:
        begun: tuple[Line, list[str]] | None = None
        for line in self.body:
            if line.text.startswith("#") or (line.prefixed and not self.header.prefixed):
                continue
            text, interrupted = line.text, 0
            if line.text[0].isdigit():
                text, interrupted = _NCCL_DEBUG.subn(r"\1", line.text[:300])
            words = text.split()
            if not words or not _is_row(words, width):
                continue
            if begun and len(begun[1]) + len(words) <= width:
                line, words = begun[0], begun[1] + words
            elif begun:
                yield begun
            begun = (line, words) if interrupted and len(words) < width else None
            if not begun:
                yield line, words
        if begun:
            yield begun


def clean(raw: str) -> tuple[str, bool]:
    """A line without colours and launchers' prefixes, and whether it had a prefix."""
    text = _COLOUR.sub("", raw).lstrip("\ufeff")
    prefix = _PREFIX.match(text)
    start = prefix.end() if prefix else 0
    return text[start:].strip(), start > 0


def find_blocks(lines: Sequence[str], headers: Mapping[str, str]) -> list[Block]:
    """Every table whose header begins with one of the tools' patterns."""
    any_header = re.compile("|".join(f"(?P<{tool}>{text})" for tool, text in headers.items()))
    blocks: list[Block] = []
    above: list[Line] = []
    for number, raw in enumerate(lines, start=1):
        text, prefixed = clean(raw[:_LONGEST])
        if not text:
            continue
        line = Line(number, " ".join(text.lower().split()), text, prefixed, raw.endswith("\n"))
        if match := any_header.match(line.text):
            if len(blocks) == MAX_TABLES:
                raise ValueError(f"line {number}: more than {MAX_TABLES:,} tables: split the file")
            blocks.append(Block(match.lastgroup or "", line, above))
            above = []
            continue
        if blocks and not blocks[-1].closed:
            blocks[-1].closed = bool(_END.match(line.text))
            blocks[-1].body.append(line)
            if line.text.split()[0].isdigit():
                above = []
        above.append(line)
    return blocks


def _is_row(words: Sequence[str], width: int) -> bool:
    """Damaged rows count too, so that they are reported and not passed over."""
    numeric = [bool(_NUMBER.fullmatch(word)) for word in words[: 2 * width]]
    mostly = 2 * sum(numeric) >= len(numeric)
    if numeric[0]:
        return mostly or len(words) == width or (len(words) > width and all(numeric[:2]))
    return mostly and len(words) == width and any(map(_decimals, words[1:]))


def _decimals(word: str) -> int:
    match = re.fullmatch(r"\d+[.,](\d+)", word)
    return len(match[1]) if match else 0
