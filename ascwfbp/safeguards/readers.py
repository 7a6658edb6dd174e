"""Tells a profile what the script wants of its gradients, which decides what may overlap."""

from __future__ import annotations

import os
from types import FrameType

from ascwfbp.compat.grad_attribute import CLIPPING
from ascwfbp.profiler.recorder import Recorder

NEED_A_NORM = (CLIPPING, "torch.amp.grad_scaler")


def note_reader(recorder: Recorder, caller: FrameType) -> None:
    frame, by_value = caller, False
    while frame.f_back and _module(frame).startswith(("torch.", "ascwfbp.")):
        by_value |= frame.f_code.co_name == "clip_grad_value_"
        frame = frame.f_back
    if _module(caller) in NEED_A_NORM and not by_value:
        recorder.norm_read()
    else:
        recorder.values_read(
            f"line {frame.f_lineno} of {os.path.basename(frame.f_code.co_filename)}"
        )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
