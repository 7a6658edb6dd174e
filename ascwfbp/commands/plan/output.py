"""The answer of `ascwfbp plan`, as text and as JSON."""

from __future__ import annotations

import textwrap

from ascwfbp.base.text import abridged, count_text, short_name, size_text, visible
from ascwfbp.commands.plan.answer import Answer
from ascwfbp.commands.plan.inputs import Inputs
from ascwfbp.solver.extrapolate import ring_traffic

VERSION = 1
_SHOWN_GROUPS = 20


def as_json(answer: Answer) -> dict[str, object]:
    schedule, inputs = answer.schedule, answer.inputs
    what_if = {
        "changes": inputs.changes,
        "given_step_seconds": answer.given_seconds,
        "throughput_ratio": answer.throughput_ratio,
    }
    return {
        "plan_version": VERSION,
        "strategy": schedule.strategy,
        "step_seconds": schedule.step_seconds,
        "lower_bound_seconds": schedule.lower_bound_seconds,
        "gap": schedule.gap,
        "compute_seconds": inputs.workload.compute_seconds,
        "lanes": schedule.lanes,
        "overlaps": schedule.overlaps,
        "sharded": schedule.sharded,
        "ranks": inputs.network.ranks,
        "extrapolated": bool(inputs.changes),
        "what_if": what_if if inputs.changes else None,
        "notes": answer.notes,
        "strategies": [
            {
                "strategy": name,
                "step_seconds": other.step_seconds,
                "waiting_seconds": answer.waiting_seconds(other),
                "groups": len(other.transfers),
                "lanes": other.lanes,
            }
            for name, other in answer.compared.items()
        ],
        "bucket_cap_mb": answer.ddp.bucket_cap_mb,
        "bucket_cap_mb_list": answer.ddp.bucket_cap_mb_list,
        "groups": [
            {
                "tensors": transfer.tensors,
                "lane": transfer.lane,
                "bytes": transfer.bytes,
                "collective": transfer.collective,
                "algorithm": transfer.algorithm,
                "sent_bytes": transfer.sent_bytes,
                "wire": transfer.wire,
                "start_seconds": span.start_seconds,
                "end_seconds": span.end_seconds,
                "needed_at": transfer.needed_at,
            }
            for transfer, span in zip(schedule.transfers, answer.timeline.transfers, strict=True)
        ],
    }


def as_text(answer: Answer) -> str:
    notes = [f"note: {visible(note)}" for note in answer.notes]
    parts = [_summary(answer), _groups(answer), _comparison(answer), _ddp(answer), notes]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def network_text(inputs: Inputs) -> str:
    network = inputs.network
    parts = [count_text(network.ranks, "rank")] if network.ranks else []
    parts.append(f"latency {network.alone(0) * 1000:.4g} ms")
    if per_byte := network.alone.last_slope:
        parts.append(f"{per_byte * 1e9:.4g} ns/B")
        if network.ranks:
            parts[-1] += (
                f" ({ring_traffic(network.ranks) * 8e-9 / per_byte:.4g} Gbit/s bus bandwidth)"
            )
    if (way := network.by_hosts) is not None:
        parts.append(f"{way.alone.last_slope * 1e9:.4g} ns/B by {way.hosts} hosts")
    return ", ".join(parts)


def _summary(answer: Answer) -> list[str]:
    schedule, inputs, workload = answer.schedule, answer.inputs, answer.inputs.workload
    update = f", update {workload.update_seconds * 1000:.3f} ms" if workload.update_seconds else ""
    lines = [
        f"{answer.name}: {count_text(len(workload.gradients), 'tensor')} "
        f"({size_text(workload.bytes)}) in {count_text(len(schedule.transfers), 'group')} "
        f"on {count_text(schedule.lanes, 'lane')}",
        f"network         {'extrapolated' if inputs.changes else inputs.source}: "
        f"{network_text(inputs)}",
        f"predicted step  {answer.step_seconds * 1000:.3f} ms "
        f"(compute {workload.compute_seconds * 1000:.3f} ms{update})",
        f"lower bound     {(schedule.lower_bound_seconds or 0.0) * 1000:.3f} ms "
        f"(gap {schedule.gap:.3%})",
    ]
    if inputs.changes:
        lines += [
            f"what if         {', '.join(inputs.changes)} (extrapolated, not measured)",
            f"without that    {answer.given_seconds * 1000:.3f} ms a step",
        ]
        if ratio := answer.throughput_ratio:
            lines[-1] += f", so the what-if trains {ratio:.3g} times the samples a second"
    return lines


def _groups(answer: Answer) -> list[str]:
    rows = []
    for index, transfer in enumerate(answer.schedule.transfers):
        span, names = answer.timeline.transfers[index], transfer.tensors
        held = short_name(names[0])
        if len(names) > 1:
            held += f" .. {short_name(names[-1])} ({len(names)})"
        if transfer.sent_bytes is not None:
            held += f", as {size_text(transfer.sent_bytes)} of rows"
        if transfer.collective == "halves":
            held += ", in halves"
        if transfer.wire is not None:
            held += f", {transfer.wire}"
        if transfer.algorithm == "hosts":
            held += ", by hosts"
        if transfer.needed_at == "forward":
            held += " *"
        rows.append(
            f"{index:5} {transfer.lane:5} {size_text(transfer.bytes):>10} "
            f"{span.start_seconds * 1000:10.3f} {span.end_seconds * 1000:10.3f}  {held}"
        )
    header = "group  lane       size   start ms     end ms  tensors"
    keys = ["* awaited by the next forward, not by step()"] * answer.schedule.overlaps
    if gathers := [g for g in answer.timeline.gathers if g.end_seconds > g.start_seconds]:
        first, last = gathers[-1].start_seconds, max(span.end_seconds for span in gathers)
        keys.append(
            f"{'These' if answer.schedule.sharded else 'First halves'} are reduce-scatters, and "
            f"all-gathers follow from {first * 1000:.3f} ms to {last * 1000:.3f} ms"
        )
    return [header, *abridged(rows, _SHOWN_GROUPS, "groups"), *keys] if rows else []


def _comparison(answer: Answer) -> list[str]:
    width = max(map(len, answer.compared))
    lines = [f"{'simulated':{width}}  groups  lanes    step ms  waiting ms  over the plan"]
    for name, schedule in answer.compared.items():
        step = schedule.step_seconds or 0.0
        ratio = f"{step / answer.step_seconds:.3f}x" if answer.step_seconds else "-"
        lines.append(
            f"{name:{width}} {len(schedule.transfers):7} {schedule.lanes:6} {step * 1000:10.3f} "
            f"{answer.waiting_seconds(schedule) * 1000:11.3f} {ratio:>14}"
        )
    return lines


def _ddp(answer: Answer) -> list[str]:
    if not answer.inputs.workload.bytes:
        return []
    caps = f"bucket_cap_mb_list={answer.ddp.bucket_cap_mb_list}"
    cap = answer.ddp.bucket_cap_mb
    advice = f"pass bucket_cap_mb={cap}" if cap else "leave bucket_cap_mb unset"
    return [
        f"On stock DDP, {advice}, or where torch has the option, pass",
        *textwrap.wrap(caps, 100, initial_indent="  ", subsequent_indent="    "),
    ]
