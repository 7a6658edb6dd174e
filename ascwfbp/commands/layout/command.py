"""`ascwfbp layout`: a hybrid parallel layout for a model, with no cluster and no profile."""

from __future__ import annotations

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from ascwfbp.base import checks
from ascwfbp.base.outputs import check_output
from ascwfbp.base.text import count_text, size_text
from ascwfbp.commands.layout import machine as layout_machine
from ascwfbp.solver.layout import layout_report, plan_layout
from ascwfbp.solver.layout.comparison import compare
from ascwfbp.solver.layout.formulas import formulas
from ascwfbp.solver.layout.plan import MAX_DEVICES, Plan
from ascwfbp.solver.layout.report import formulas_text
from ascwfbp.solver.layout.space import node_size

MOST_SIZE = 2**24


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --devices N [--per-node N] [--memory SIZE] [options]"
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face model's name, folder or config.json; or module:function or "
        "file.py:function, which returns a model and one step's whole batch on the meta device",
    )
    parser.add_argument(
        "--real-weights", action="store_true", help="run that function on the CPU instead"
    )
    add = parser.add_argument_group("the job").add_argument
    add("--devices", type=int, required=True, metavar="N")
    add(
        "--batch", type=int, metavar="N", help="a Hugging Face model's samples; default: 1 a device"
    )
    add("--length", type=int, metavar="N", help="and their tokens; default: 1024, or its most")
    add("--per-node", type=int, default=1, metavar="N", help="devices in a node; default: 1")
    add("--memory", metavar="SIZE", help="what a device may use, as 40GB; default: no limit")
    add("--pipeline", action="store_true", help="also consider pipelines")
    add("--split-batch", action="store_true", help="each device has its own inputs and outputs")
    layout_machine.configure(parser)
    add = parser.add_argument_group("output").add_argument
    add("--formulas", action="store_true", help="also print each layer's amounts as formulas")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--output", metavar="FILE", help="also save the plan, for parallelize(plan=FILE)")


def run(args: argparse.Namespace) -> int:
    checks.whole(args.devices, "--devices", 1, MAX_DEVICES)
    per_node = node_size(args.devices, checks.whole(args.per_node, "--per-node", 1, MAX_DEVICES))
    memory = None if args.memory is None else layout_machine.parse_memory(args.memory)
    if args.pipeline and args.split_batch:
        raise ValueError("a pipeline reads the whole batch: give --pipeline or --split-batch")
    sizes = {"--batch": args.batch, "--length": args.length}
    given = [checks.whole(n, name, 1, MOST_SIZE) for name, n in sizes.items() if n is not None]
    is_function = args.model.endswith(".py") or (
        ":" in args.model and not Path(args.model).exists()
    )
    if given and is_function:
        raise ValueError("a function returns its own batch: leave out --batch and --length")
    if args.output is not None:
        inputs = args.network, args.inside_network, args.model, args.model.rpartition(":")[0]
        check_output(args.output, "--output", Plan.KIND, inputs)
    machine, notes = layout_machine.read_machine(args)

    from ascwfbp.commands.layout import target  # Bad options need not wait for torch.

    if is_function:
        graph = target.read_graph(args.model, args.real_weights)
    else:
        graph, note = target.read_pretrained(args.model, args.batch or args.devices, args.length)
        notes.insert(0, note)
    began = time.perf_counter()
    plan = plan_layout(
        graph,
        args.devices,
        per_node=per_node,
        memory=memory,
        machine=machine,
        pipeline=args.pipeline,
        split_batch=args.split_batch,
    )
    seconds = time.perf_counter() - began
    if args.output is not None:
        plan.save(args.output)
    if args.json:
        fields = {"kind": "layout report", "version": 1, "search_seconds": seconds, "notes": notes}
        fields |= asdict(compare(graph, plan, per_node, machine, memory))
        fields["formulas"] = [asdict(each) for each in formulas(graph, plan)]
        print(json.dumps({**fields, "plan": json.loads(plan.to_json())}, indent=2))
        return 0
    weights = size_text(sum(value.bytes for value in graph.parameters))
    print(f"{count_text(len(graph.operators), 'operator')} and {weights} of parameters")
    print(*notes, layout_report(graph, plan, per_node, machine, memory), sep="\n")
    if args.formulas:
        print("", formulas_text(graph, plan), sep="\n")
    return 0
