"""The names, arguments, flags and module paths that users have. Add to them, and remove none."""

import importlib.util
import inspect
import pkgutil
import re

import pytest
from launching import ROOT

import ascwfbp
from ascwfbp.commands.cli import main

# Each with its first arguments, in order.
NAMES = """
CommunicationError:
DistributedDataParallel: module args schedule lanes transport interface timeout wire
MismatchError:
Optimizer: optimizer named_parameters compression backward_passes_per_step op
    gradient_predivide_factor num_groups groups sparse_as_dense process_set schedule lanes
    transport interface timeout sync overlap shard
Schedule: transfers strategy step_seconds lower_bound_seconds
broadcast_optimizer_state: optimizer root_rank interface timeout
broadcast_parameters: params root_rank interface timeout
compile: model search_seconds estimator dynamic
join:
local_rank:
parallelize: model example_inputs plan memory pipeline split_batch profile init schedule wire
    interface timeout
rank:
size:
program.Local:
program.Program: outputs
program.ProgramError:
program.Replicated:
program.Runner:
program.Sliced: dim
program.Tensor:
program.all_gather: x
program.all_reduce: x
program.input: name shape layout dtype ranks requires_grad
program.reduce_scatter: x dim
program.send: x to
program.state: name shape dtype ranks
solver.MAX_LANES:
solver.STRATEGIES:
solver.Curve: bytes seconds
solver.Gradient: name bytes ready_seconds needed_seconds
solver.Network: latency_seconds alone link ranks
solver.Schedule: transfers strategy step_seconds lower_bound_seconds
solver.Slice: tensor start_byte stop_byte
solver.Span:
solver.Timeline:
solver.Transfer: slices lane collective algorithm needed_at sent_bytes
solver.Workload: gradients forward_seconds backward_seconds update_seconds pack_seconds_per_byte
solver.buckets: sizes bucket_bytes lanes
solver.check_strategy: name
solver.cycle_lower_bound: workload network
solver.is_strategy: name
solver.lower_bound: workload network
solver.simulate: schedule workload network
solver.solve: workload network strategy lanes max_lanes max_group_bytes
solver.solve_cycle: workload network lanes max_lanes shard overlap max_group_bytes group_seconds
solver.solve_robustly: workload network lanes max_lanes group_seconds budget_seconds
solver.split_large: schedule max_bytes lanes
solver.layout.Machine: between inside flops_per_second bytes_per_second update_bytes_per_second
solver.layout.NothingFits:
solver.layout.Plan: graph mesh operators parameters micro_batches split_batch search sent_bytes
    memory_bytes seconds
solver.layout.data_plan: graph devices split_batch
solver.layout.expert_plan: graph devices tensor split_batch
solver.layout.layout_report: graph plan per_node machine memory
solver.layout.named_plans: graph devices
solver.layout.pipelined_plan: graph devices stages micro_batches tensor
solver.layout.plan_2d: graph devices split_batch
solver.layout.plan_3d: graph devices split_batch
solver.layout.plan_layout: graph devices per_node memory machine pipeline split_batch
solver.layout.predict: graph plan prices per_node
solver.layout.replicated_plan: graph devices split_batch
profiler.formats.read_layers: path
profiler.formats.read_network: path run contention
"""
OPTIMIZER = """
schedule tuning fusion report backward_passes_per_step set_backward_passes_per_step synchronize
no_sync clip_grad_norm_ flush consolidate_state_dict skip_synchronize step zero_grad state_dict
close
"""
FLAGS = """
compare: --steps --rounds --seconds --wire --schedule --lanes --transport --interface --timeout
plan: --network --run --latency --per-byte --contention --bandwidth --ranks --measured-ranks
    --batch-size --measured-batch-size --lanes --strategy --overlap --shard --json --plot --output
layout: --real-weights --devices --per-node --memory --pipeline --split-batch --performance
    --network --run --measured-ranks --bandwidth --latency --inside-network --inside-run
    --inside-measured-ranks --inside-bandwidth --inside-latency --tflops --memory-bandwidth
    --formulas --json --output
show: --run --json
profile: -o --output --device --steps --transport --interface --lanes --timeout
estimator: -o --output --rounds --regions --models --steps --device --threads --samples --json
doctor: --interface --gpu -o --output --timeout
testbed: --hosts --rate --launcher
install-horovod: --without-mpi --without-cuda --force
"""
EXPERIMENTS = """
against bench cycle_plans fusion layout_overhead layouts make_tables peak_memory programs soak
solver_speed
"""


def rows(table):
    return {name: rest.split() for name, rest in re.findall(r"(\S+):((?:.|\n )*)", table)}


@pytest.mark.parametrize(("name", "arguments"), rows(NAMES).items(), ids=list(rows(NAMES)))
def test_a_name_keeps_its_arguments(name, arguments):
    module, _, member = f"ascwfbp.{name}".rpartition(".")
    assert member in importlib.import_module(module).__all__
    value = getattr(importlib.import_module(module), member)
    if arguments:
        found = inspect.signature(value.__new__ if name == "Optimizer" else value).parameters
        assert [each for each in found if each != "cls"][: len(arguments)] == arguments


def test_the_optimizer_keeps_its_members():
    assert set(OPTIMIZER.split()) <= set(vars(ascwfbp.Optimizer))


def test_the_top_of_the_package_has_the_public_names_and_nothing_else():
    assert set(dir(ascwfbp)) == {name for name in rows(NAMES) if "." not in name}
    loose = [found.name for found in pkgutil.iter_modules(ascwfbp.__path__) if not found.ispkg]
    assert loose == ["__main__", "run"]


@pytest.mark.parametrize(("command", "flags"), rows(FLAGS).items(), ids=list(rows(FLAGS)))
def test_a_command_keeps_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags) <= set(re.findall(r"(?<![\w-])-[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("name", EXPERIMENTS.split())
def test_an_experiment_keeps_its_name(name):
    assert '"__main__"' in (ROOT / "experiments" / f"{name}.py").read_text()
