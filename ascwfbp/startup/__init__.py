"""Changes an unmodified job from outside, in every Python process that it starts.

Scripts and frameworks start their other ranks as they like, and all must run the same engine. So
the request travels in the environment, and `site/sitecustomize.py` acts on it when torch loads.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "ASCWFBP_STARTUP"


def environment(**request: Any) -> dict[str, str]:
    """This process's, with a request for `changes.apply`."""
    folders = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    return {**os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(request)}


def request() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE, "{}")))
