"""Finds benchmarks' tables in a job's output, among launchers' prefixes and debug lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ascwfbp.profiler.formats.prefixes import clean, untangled
from ascwfbp.profiler.formats.table import Row
from ascwfbp.profiler.formats.text import MAX_TABLES, check_rows

_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?|n/a|[-+]?(?:nan|inf)")
_END = re.compile(r"# ?(?:osu |benchmarking |out of bounds|avg bus|nthread|collective test)")
# NCCL can write its message into the middle of a row, with no space before the host's name.
_NCCL_DEBUG = re.compile(r"((?<= )sum)?[a-z][\w.-]{0,63}:\d+:\d+ \[-?\d+\] nccl .*")
_LABEL = re.compile(r"\[\d{1,7}\]")  # MPICH and Intel MPI label each piece of a row.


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
        for line, words in _without_echoes(list(self.words(len(titles))), len(titles)):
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

    def words(self, width: int) -> Iterator[tuple[Line, list[str]]]:
        """Each line that may be a row, joined up where a debug message has broken it."""
        begun: tuple[Line, list[str]] | None = None
        for line in self.body:
            if line.text.startswith("#") or (line.prefixed and not self.header.prefixed):
                continue
            text, interrupted = line.text, 0
            if line.text[0].isdigit():
                text, interrupted = _NCCL_DEBUG.subn(r"\1", line.text[:300])
                text = _LABEL.sub(" ", text)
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


def find_blocks(lines: Sequence[str], headers: Mapping[str, str]) -> list[Block]:
    """Every table whose header begins with one of the tools' patterns."""
    any_header = re.compile("|".join(f"(?P<{tool}>{text})" for tool, text in headers.items()))
    blocks: list[Block] = []
    above: list[Line] = []
    for number, raw, complete in untangled(lines):
        text, prefixed = clean(raw)
        if not text:
            continue
        line = Line(number, " ".join(text.lower().split()), text, prefixed, complete)
        if match := any_header.match(line.text):
            if len(blocks) == MAX_TABLES:
                raise ValueError(f"line {number}: more than {MAX_TABLES:,} tables: split the file")
            blocks.append(Block(match.lastgroup or "", line, above))
            above = []
            continue
        if blocks and not blocks[-1].closed:
            blocks[-1].closed = bool(_END.match(line.text))
            blocks[-1].body.append(line)
            if (words := line.text.split())[0].isdigit() and _has_time(words):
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


def _without_echoes(rows: list[tuple[Line, list[str]]], width: int) -> list[tuple[Line, list[str]]]:
    """Nothing ends OSU's table, so what a job script prints next, as `4 32`, can pass for a row.

    After the last line that is printed as the tools do, a row has to continue the sizes.
    """
    sure = [i for i, (_, words) in enumerate(rows) if len(words) >= width and _has_time(words)]
    if not sure:
        return rows
    kept = rows[: sure[-1] + 1]
    for line, words in rows[len(kept) :]:
        last, size = (int(w[0]) if w[0].isdecimal() else 0 for w in (kept[-1][1], words))
        if not line.complete or (size > last and size % max(last, 1) == 0):
            kept.append((line, words))
    return kept


def _has_time(words: Sequence[str]) -> bool:
    return any(_decimals(word.lstrip("-")) >= 2 for word in words[1:])


def _decimals(word: str) -> int:
    match = re.fullmatch(r"\d+[.,](\d+)", word)
    return len(match[1]) if match else 0
