"""News shows once: on standard error, or where the script's logging sends it."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ("", "", "ascwfbp: 100% \\x1b news\n"),
        ("logging.basicConfig(format='%(name)s|%(message)s')", "", "ascwfbp|100% \\x1b news\n"),
        ("", "logger.addHandler(logging.StreamHandler())", "100% \\x1b news\n"),
        ("logger.setLevel(logging.WARNING)", "", ""),
        ("", "logger.setLevel(logging.WARNING)", ""),
        ("", "logging.basicConfig(level='ERROR')", ""),
        ("logger.setLevel('INFO')", "logging.root.setLevel('ERROR')", "ascwfbp: 100% \\x1b news\n"),
    ],
)
def test_news(before, after, shown):
    lines = ["import logging", "logger = logging.getLogger('ascwfbp')", before]
    lines += ["from ascwfbp.base import log", after, "log.say('100% \\x1b news')"]
    command = [sys.executable, "-c", "\n".join(lines)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stderr == shown
