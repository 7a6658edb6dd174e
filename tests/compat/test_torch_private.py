"""Fails when torch moves a private name. Those that make groups are used by every real job."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ascwfbp.compat import torch_private
from ascwfbp.engine.backward_end import BackwardEnd
from ascwfbp.lanes import nccl_settings


def test_version_counts_writes():
    tensor = torch.zeros(2)
    before = torch_private.version(tensor)
    torch_private.copy_all([tensor], [torch.ones(2)])
    assert tensor.tolist() == [1, 1] and torch_private.version(tensor) > before


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_an_unreadable_tensor_raises_until_its_data_is_back():
    assert torch_private.CAN_REFUSE_READS
    parameter = torch.nn.Parameter(torch.ones(2))
    contents, before = parameter.detach(), torch_private.version(parameter)
    parameter.data = torch_private.unreadable(parameter, "Not yet")
    with pytest.raises(RuntimeError, match="Not yet"):
        parameter + 1
    parameter.data = contents
    assert parameter.tolist() == [1, 1] and torch_private.version(parameter) == before


def test_storage_users_counts_views():
    tensor = torch.zeros(2)
    alone = torch_private.storage_users(tensor)
    view = tensor[1:]
    assert torch_private.storage_users(tensor) == alone + 1
    del view
    assert torch_private.storage_users(tensor) == alone


def test_other_users_is_the_number_of_other_tensors():
    tensor = torch.ones(4)
    assert [torch_private.other_users(tensor) for _ in range(2)] == [0, 0]
    view = tensor[1:]
    assert torch_private.other_users(tensor) == torch_private.other_users(view) == 1


def test_a_swap_is_noticed_and_its_hooks_come_back():
    parameter, calls = torch.nn.Parameter(torch.ones(2)), []
    parameter.register_post_accumulate_grad_hook(calls.append)
    assert list(torch_private.accumulation_hooks(parameter)) == [calls.append]
    before = torch_private.identity(parameter)
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.zeros(2)))
    assert torch_private.identity(parameter) != before
    torch_private.restore_hooks(parameter)
    parameter.sum().backward()
    assert len(calls) == 1


def test_an_allowed_subclass_is_clipped_with_foreach():
    kind = type("Kind", (torch.Tensor,), {})
    parameter = torch.zeros(1, requires_grad=True)
    parameter.grad = torch.ones(1).as_subclass(kind)

    def uses_foreach():
        with mock.patch("torch._foreach_clamp_min_") as clamp:
            torch.nn.utils.clip_grad_value_([parameter], 1.0)
        return clamp.called

    assert not uses_foreach()
    torch_private.allow_foreach(kind)
    assert uses_foreach()


def test_a_function_can_be_kept_from_the_compiler():
    graphs = []
    kept = torch_private.never_compiled(lambda x: x + 1)
    for function, count in ((kept, 0), (lambda x: x + 2, 1)):
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(
            torch.ones(1)
        )
        assert len(graphs) == count


def test_only_the_outermost_backward_ends():
    layer, events = torch.nn.Linear(2, 2), []
    end = BackwardEnd(lambda: events.append("end"))
    layer.weight.register_post_accumulate_grad_hook(lambda _: events.append("grad") or end.watch())
    values = torch.ones(2, requires_grad=True)
    for _ in range(2):
        values = checkpoint(layer, values, use_reentrant=True)
    values.sum().backward()
    assert events == ["grad", "grad", "end"]


def test_a_hook_runs_first_until_it_is_removed():
    layer, events = torch.nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda *_: events.append("theirs"))
    remove = torch_private.hook_before_forward([layer], lambda *_: events.append("ours"))
    layer(torch.ones(2))
    remove()
    layer(torch.ones(2))
    assert events == ["ours", "theirs", "theirs"]


def test_plain_execution_leaves_the_forwards_modes():
    square = torch.ones(2, 2)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        with torch_private.plain_execution():
            result = square @ torch.ones(2, 2)
        assert torch.is_inference_mode_enabled()
    assert (result.dtype, result.is_cpu, result.is_inference()) == (torch.float32, True, False)


def test_step_hooks_can_be_seen_skipped_and_run(monkeypatch):
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(torch_private.torch_optimizer, name, {})  # Layouts leave theirs.
    optimizer, calls = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1), []
    assert not torch_private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert torch_private.has_step_hooks(optimizer)
    torch_private.with_step_hooks(lambda _: calls.append("step"))(optimizer)
    torch_private.without_step_hooks(optimizer)()
    assert calls == ["step", "hook"]


def test_a_noted_step_satisfies_a_scheduler(recwarn):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_private.note_step(optimizer)
    scheduler.step()
    assert not recwarn


@pytest.mark.skipif(bool(nccl_settings.why_unusable()), reason="needs a torch with NCCL")
def test_nccl_has_the_names_that_only_a_gpu_would_reach():
    group, options = dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()
    for names in (
        ["abort"],
        ["shutdown", "_shutdown"],
        ["reduce_scatter_single", "_reduce_scatter_base"],
        ["all_gather_single", "_allgather_base"],
        ["alltoall_base"],
        ["_get_sequence_number_for_group"],
    ):
        assert any(hasattr(group, name) for name in names), names
    assert hasattr(options, "_timeout") and hasattr(options, "is_high_priority_stream")
    assert hasattr(dist.Work, "get_future_result")
