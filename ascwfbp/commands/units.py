"""Times and bandwidths as people type them in options."""

from __future__ import annotations

import re

from ascwfbp.base.checks import show

_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(\D*?)\s*")
_PER_SECOND = {"": 1, "s": 1, "ms": 10**3, "us": 10**6, "\u03bcs": 10**6, "ns": 10**9, "ps": 10**12}
# A lone `b` is a bit and `B` a byte. Only with `/s` or `ps` is that said plainly enough to trust.
_RATE = re.compile(r"(?i:([kmgt]i?)?)(?:((?i:bits?(?:/s)?|be)|b/s|bps)|B/s|Bps)")


def parse_seconds(text: str, option: str) -> float:
    """`1.4ms`, or plain seconds. `/B` may follow the unit."""
    match = _QUANTITY.fullmatch(text[:100])
    unit = re.sub("/b(yte)?$", "", match[2].casefold()) if match else None
    if not match or unit not in _PER_SECOND:
        raise ValueError(
            f"{option} must be seconds, or a number with s, ms, us or ns as in 1.4ms, "
            f"not {show(text)}"
        )
    return float(match[1]) / _PER_SECOND[unit]


def parse_bandwidth(
    text: str,
    option: str,
    least: tuple[str, float] = ("1kbit", 1e3),
    most: tuple[str, float] = ("1000Tbit", 1e15),
) -> float:
    """The bytes per second of `10Gbit`, `10Gb/s`, `10Gbps` or `1.25GB/s`. Limits are in bits."""
    match = _QUANTITY.fullmatch(text[:100])
    unit = _RATE.fullmatch(match[2]) if match else None
    if not match or not unit:
        raise ValueError(
            f"{option} must be a number with a unit, as in 10Gbit for bits or 1.25GB/s for "
            f"bytes, not {show(text)}"
        )
    prefix = (unit[1] or " ").lower()
    scale = (1024.0 if prefix[1:] else 1000.0) ** " kmgt".index(prefix[0])
    rate: float = float(match[1]) * scale / (8 if unit[2] else 1)
    if not least[1] <= 8 * rate <= most[1]:
        raise ValueError(f"{option} must be from {least[0]} to {most[0]}, not {show(text)}")
    return rate
