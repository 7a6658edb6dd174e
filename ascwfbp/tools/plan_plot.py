"""The answer of `ascwfbp plan` as a picture: the strategies' steps, and the plan's timeline."""

from __future__ import annotations

import io

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ascwfbp.tools.plan_answer import Answer
from ascwfbp.tools.plan_output import network_text
from ascwfbp.tools.terminal import count_text, size_text

FORWARD, COMPUTE, WAITING, TRANSFER = "#c9d3dc", "#93a4b5", "#e08a3c", "#2f78b7"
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
        figure.savefig(output, format=file_format)
    return output.getvalue()


def _steps(axes: Axes, answer: Answer) -> None:
    workload = answer.inputs.workload
    busy = (workload.compute_seconds + workload.update_seconds) * 1000
    steps = [(schedule.step_seconds or 0.0) * 1000 for schedule in answer.compared.values()]
    names = list(answer.compared)
    axes.barh(names, [min(busy, step) for step in steps], color=COMPUTE, label="compute")
    waits = [max(step - busy, 0.0) for step in steps]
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
    schedule, workload = answer.schedule, answer.inputs.workload
    step = answer.step_seconds * 1000
    end = max([step, *(span.end_seconds * 1000 for span in answer.timeline.transfers)]) or 1.0

    def bars(row: int, spans: list[tuple[float, float, str]], colour: str, ink: str) -> None:
        widths = [(start * 1000, (stop - start) * 1000) for start, stop, _ in spans]
        edge = 0.6 if len(spans) < 100 else 0
        axes.broken_barh(widths, (row - 0.4, 0.8), facecolor=colour, edgecolor="white", lw=edge)
        for (left, width), (*_, label) in zip(widths, spans, strict=True):
            if width / end > 0.0095 * len(label):
                axes.text(left + width / 2, row, label, ha="center", va="center", size=8, c=ink)

    updating = answer.step_seconds - workload.update_seconds
    bars(0, [(0.0, workload.forward_seconds, "forward")], FORWARD, "black")
    bars(0, [(workload.forward_seconds, workload.compute_seconds, "backward")], COMPUTE, "black")
    bars(0, [(workload.compute_seconds, updating, "waiting")], WAITING, "black")
    bars(0, [(updating, answer.step_seconds, "update")], FORWARD, "black")
    timed = list(zip(schedule.transfers, answer.timeline.transfers, strict=True))
    for lane in range(schedule.lanes):
        spans = [
            (s.start_seconds, s.end_seconds, size_text(t.bytes)) for t, s in timed if t.lane == lane
        ]
        bars(lane + 1, spans, TRANSFER, "white")
    tracks = ["compute", *(f"lane {lane}" for lane in range(schedule.lanes))]
    axes.set_yticks(range(len(tracks)), tracks)
    axes.set_ylim(len(tracks) - 0.5, -0.5)
    axes.set_xlim(0, end * 1.01)
    axes.set_xlabel("ms from the start of the step")
    axes.set_title(f"The plan: {schedule.strategy}, {count_text(len(timed), 'group')}")
