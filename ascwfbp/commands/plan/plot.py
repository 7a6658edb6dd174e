"""The answer of `ascwfbp plan` as a picture: the strategies' steps, and the plan's timeline."""

from __future__ import annotations

import io
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascwfbp.base.outputs import PLOT_CREATOR
from ascwfbp.base.text import count_text, size_text
from ascwfbp.commands.plan.answer import Answer
from ascwfbp.commands.plan.output import network_text

FORWARD, COMPUTE, WAITING, TRANSFER, GATHER = "#c9d3dc", "#93a4b5", "#e08a3c", "#2f78b7", "#2e8b6a"
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "ytick.left": False,
    "text.usetex": False,
}
_WIDTH, _ROW = 10.0, 0.32  # Inches.
_LETTER = 0.009  # The share of the time axis that a letter of a label covers.


def draw(answer: Answer, file_format: str) -> bytes:
    rows = len(answer.compared), answer.schedule.lanes + 1
    height = 2.3 + _ROW * sum(rows)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(_WIDTH, height), dpi=110)
        # Placed by hand, since a layout engine draws everything twice.
        top = figure.add_axes(
            (0.14, 1 - (1 + _ROW * rows[0]) / height, 0.83, _ROW * rows[0] / height)
        )
        bottom = figure.add_axes((0.14, 0.55 / height, 0.83, _ROW * rows[1] / height))
        workload, inputs = answer.inputs.workload, answer.inputs
        about = f"{count_text(len(workload.gradients), 'tensor')}, {size_text(workload.bytes)}"
        figure.text(0.02, 1 - 0.28 / height, f"{about}; {network_text(inputs)}", weight="bold")
        label = f"Extrapolated: {', '.join(inputs.changes)}. " if inputs.changes else ""
        figure.text(0.02, 1 - 0.5 / height, f"{label}All times are simulated.", color="#555555")
        _steps(top, answer)
        _timeline(bottom, answer)
        output = io.BytesIO()
        creator = {"Software" if file_format == "png" else "Creator": PLOT_CREATOR}
        figure.savefig(output, format=file_format, metadata=creator)
    return output.getvalue()


def _steps(axes: Axes, answer: Answer) -> None:
    steps = [(schedule.step_seconds or 0.0) * 1000 for schedule in answer.compared.values()]
    names = list(answer.compared)
    waits = [answer.waiting_seconds(schedule) * 1000 for schedule in answer.compared.values()]
    busy = [step - wait for step, wait in zip(steps, waits, strict=True)]
    axes.barh(names, busy, color=COMPUTE, label="compute")
    axes.barh(names, waits, left=busy, color=WAITING, label="waiting for the network")
    bound = (answer.schedule.lower_bound_seconds or 0.0) * 1000
    axes.axvline(bound, color="black", linewidth=1, linestyle=":", label="the plan's lower bound")
    for row, step in enumerate(steps):
        axes.text(step, row, f"  {step:.2f}", va="center", weight="normal" if row else "bold")
    axes.set_xlim(0, max(steps) * 1.1 or 1)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title("A step under each strategy, in ms")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, fontsize=9)


def _timeline(axes: Axes, answer: Answer) -> None:
    schedule, timeline = answer.schedule, answer.timeline
    step = timeline.step_seconds
    end = max([step, *(span.end_seconds for span in (*timeline.transfers, *timeline.gathers))])
    axes.set_xlim(0, end * 1010 or 1)
    start, stop = timeline.backward_start_seconds, timeline.backward_end_seconds
    for first, last, label, colour in (
        (0.0, start, "forward", FORWARD),
        (start, stop, "backward", COMPUTE),
        (stop, step, "update", FORWARD),
        (step, end, "next step", "#eef1f4"),
    ):
        _bars(axes, 0, [(*part, label) for part in _outside(timeline.waits, first, last)], colour)
    _bars(axes, 0, [(*wait, "waiting") for wait in timeline.waits], WAITING)
    for spans, colour in ((timeline.transfers, TRANSFER), (timeline.gathers, GATHER)):
        for lane in range(schedule.lanes):
            timed = zip(schedule.transfers, spans, strict=False)
            own = [
                (s.start_seconds, s.end_seconds, size_text(t.bytes))
                for t, s in timed
                if t.lane == lane
            ]
            _bars(axes, lane + 1, own, colour, "white")
    if end > step:
        axes.axvline(step * 1000, color="black", linewidth=1)
    tracks = ["compute", *(f"lane {lane}" for lane in range(schedule.lanes))]
    axes.set_yticks(range(len(tracks)), tracks)
    axes.set_ylim(len(tracks) - 0.5, -0.5)
    axes.set_xlabel("ms from the start of the step")
    key = " (reduce-scatters in blue, all-gathers in green)" * schedule.sharded
    axes.set_title(f"The plan: {answer.name}, {count_text(len(schedule.transfers), 'group')}{key}")


def _outside(
    waits: Sequence[tuple[float, float]], start: float, stop: float
) -> list[tuple[float, float]]:
    """The parts of an interval in which the training thread is not waiting."""
    edges = [start, *(min(max(edge, start), stop) for wait in waits for edge in wait), stop]
    return [
        (left, right) for left, right in zip(edges[::2], edges[1::2], strict=True) if left < right
    ]


def _bars(
    axes: Axes, row: int, spans: list[tuple[float, float, str]], colour: str, ink: str = "black"
) -> None:
    places = [(start * 1000, (stop - start) * 1000) for start, stop, _ in spans]
    whole = axes.get_xlim()[1]
    # A white edge parts neighbours, but would hide a short transfer.
    edges = ["white" if width > whole / 300 else colour for _, width in places]
    axes.broken_barh(places, (row - 0.4, 0.8), facecolor=colour, edgecolor=edges, linewidth=0.6)
    for (left, width), (*_, label) in zip(places, spans, strict=True):
        if width / whole > _LETTER * len(label):
            axes.text(left + width / 2, row, label, ha="center", va="center", size=8, color=ink)
