"""`make bench`: the same as `python -m experiments bench`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from experiments import __main__ as cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(["bench", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
