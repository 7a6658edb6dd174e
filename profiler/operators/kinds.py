"""Sorts ATen operators by what Inductor makes of them, and counts their arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ascwfbp.profiler.operators.records import Operand

_NAMES = {
    "view": "_unsafe_view unsafe_split empty empty_like empty_strided empty_permuted new_empty "
    "new_empty_strided sym_size sym_stride sym_numel sym_storage_offset inductor_lookup_seed",
    "pointwise": "convert_element_type _to_copy fma native_dropout_backward tril triu",
    "transcendental": "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos "
    "atan atan2 asinh acosh atanh erf erfc erfinv lgamma sigmoid gelu gelu_backward silu "
    "silu_backward mish softplus elu",
    "reduction": "sum mean prod amax amin max min argmax argmin any all var std var_mean cumsum "
    "linalg_vector_norm logsumexp prepare_softmax_online _softmax _log_softmax "
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm "
    "native_layer_norm_backward native_group_norm native_group_norm_backward "
    "_native_batch_norm_legit_functional native_batch_norm_backward avg_pool2d "
    "avg_pool2d_backward _adaptive_avg_pool2d max_pool2d_with_indices "
    "max_pool2d_with_indices_backward _low_memory_max_pool_with_offsets "
    "_low_memory_max_pool2d_with_offsets",
    "copy": "clone copy cat stack constant_pad_nd slice_scatter select_scatter slice_backward "
    "select_backward as_strided_scatter repeat flip rev roll lift_fresh_copy",
    "fill": "full full_like zeros zeros_like ones ones_like new_zeros new_ones new_full fill "
    "scalar_tensor arange iota",
    "index": "embedding embedding_dense_backward gather index _unsafe_index index_select index_put "
    "_unsafe_index_put index_add scatter scatter_add _unsafe_masked_index nll_loss_forward "
    "nll_loss_backward _unsafe_masked_index_put_accumulate _low_memory_max_pool_offsets_to_indices "
    "_low_memory_max_pool2d_offsets_to_indices",
    "random": "rand randn randint rand_like randn_like bernoulli native_dropout inductor_random "
    "inductor_randint inductor_seeds inductor_seed",
    "matmul": "mm addmm bmm baddbmm mv addmv",
    "convolution": "convolution convolution_backward",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def kind_of(target: Any, gives_tensors: bool) -> str:
    if target is operator.getitem or not gives_tensors:
        return "view"
    if not is_builtin(target):
        return "other"
    name = target.__name__.partition(".")[0].removesuffix("_")
    if name in _KINDS:
        return _KINDS[name]
    if target.is_view:
        return "view"
    if "attention" in name:
        return "attention"
    return "pointwise" if torch.Tag.pointwise in target.tags else "other"


def is_builtin(target: Any) -> bool:
    """Only these are run on made-up tensors: another might communicate, or trust its input."""
    return getattr(target, "namespace", None) in ("aten", "prims") and hasattr(target, "tags")


def flops_of(kind: str, target: str, reads: Sequence[Operand], shape: tuple[int, ...]) -> int:
    shapes = [operand.shape for operand in reads]
    backward = "backward" in target
    if kind == "view":
        return 0
    if kind == "matmul":
        return 2 * math.prod(shape) * shapes[-2][-1]
    if kind == "convolution":
        image, weight = (shapes[0], shapes[2]) if backward else (shape, shapes[1])
        return (4 if backward else 2) * math.prod(image) * math.prod(weight[1:])
    if kind == "attention":
        query, key = shapes[1:3] if backward else shapes[:2]
        return (10 if backward else 4) * math.prod(query) * key[-2]
    return max(math.prod(one) for one in (shape, *shapes))
