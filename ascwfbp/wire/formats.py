"""How values lie on the wire. All but "bf16" go in blocks, and zeros fill up the last one.

"bf16" is the upper half of each value.

"int8" and "int4" are every block's codes, and then every block's step as a bf16. A value is its
code times the step, a product that float32 holds exactly, so every device decodes the same bits.
A byte of "int4" has code i in its lower half, and code i + 64 in its upper one. A negative step
marks a block that is not all finite: there the largest codes stand for the infinities, and the
lowest for NaN.

"lossless" keeps every bit. A block's exponents lie close together, so each takes four bits, as
its distance from the largest. Those that lie too far off follow whole. A block of zeros takes one
byte, and lower halves that are all zero, as after a backward in bfloat16, take none.
"""

from __future__ import annotations

BLOCK = 128
BITS = {"bf16": 16, "int8": 8, "int4": 4}


def room(wire: str, count: int) -> int:
    """The bytes that so many values take. Under "lossless", the most that they can."""
    blocks = -(-count // BLOCK)
    if wire == "lossless":
        return blocks * (4 * BLOCK + 1)
    return 2 * count if wire == "bf16" else blocks * (BLOCK * BITS[wire] // 8 + 2)
