"""Which operations CUDA refuses when their operands are on two devices.

Only those that are named here are refused: an operation that is not known raises no alarm.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

CPU = "cpu"
# A device, CPU, or None for a tensor that we lost track of.
Where = Callable[[Any], Any]
# The tensor that is out of place, and the device of the others.
Refusal = tuple[Any, Any]

# They take a CPU tensor of no dimensions as a number, unless they write to it.
_ELEMENTWISE = """
add sub subtract rsub mul multiply div divide truediv true_divide floordiv floor_divide mod fmod
remainder pow float_power eq ne lt le gt ge greater greater_equal less less_equal not_equal and or
xor bitwise_and bitwise_or bitwise_xor lshift rshift bitwise_left_shift bitwise_right_shift
logical_and logical_or logical_xor maximum minimum max min fmax fmin atan2 arctan2 hypot copysign
logaddexp logaddexp2 xlogy where addcmul addcdiv lerp mse_loss l1_loss smooth_l1_loss huber_loss
"""
# They want every tensor that has a dimension on one device.
_STRICT = """
matmul mm bmm mv dot vdot inner outer ger addmm addmv addbmm baddbmm addr einsum tensordot kron
cross cdist dist linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d embedding embedding_bag batch_norm layer_norm group_norm instance_norm rms_norm
prelu grid_sample scaled_dot_product_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell
cross_entropy nll_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
cosine_similarity pairwise_distance cosine_embedding_loss margin_ranking_loss triplet_margin_loss
hinge_embedding_loss soft_margin_loss multilabel_soft_margin_loss multi_margin_loss
poisson_nll_loss gaussian_nll_loss cat concat concatenate stack hstack vstack dstack column_stack
gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill take
take_along_dim masked_fill masked_scatter masked_select clamp clip isclose allclose equal isin
searchsorted bucketize bincount stft istft complex polar normal
"""
_KINDS = {
    **dict.fromkeys(_ELEMENTWISE.split(), "elementwise"),
    **dict.fromkeys(_STRICT.split(), "strict"),
    "getitem": "index",
    "setitem": "index",
    "multi_head_attention_forward": "attention",
}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"


@functools.cache
def _read(name: str) -> tuple[str, bool]:
    """Its kind, and whether it writes to its first operand."""
    base, writes = name.strip("_"), name.endswith("_") and not name.endswith("__")
    if name.startswith("_foreach_"):
        return ("lists" if base.removeprefix("foreach_") in _ELEMENTWISE.split() else ""), writes
    if name.startswith("_fused_") and name.endswith(("adam_", "adamw_", "sgd_")):
        return "lists", True
    if name.startswith("__") and base[:1] in "ir" and base[1:] in _OPERATORS.split():
        base, writes = base[1:], base[0] == "i"
    return _KINDS.get(base, ""), writes


def tensors_in(items: Any) -> Iterator[Any]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, (list, tuple)):
            yield from tensors_in(item)


def refusal(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], where: Where
) -> Refusal | None:
    kind, writes = _read(name)
    if kind == "index":
        return _of_index(name, args, where)
    if kind == "lists":
        lists = [arg for arg in args if isinstance(arg, (list, tuple)) and len(arg)]
        rows = (list(tensors_in(row)) for row in zip(*lists))
        return next(filter(None, (_odd([t for t in row if t.dim()], where) for row in rows)), None)
    operands = list(tensors_in((*args, *kwargs.values()))) if kind else []
    if kind == "attention" and kwargs.get("is_causal"):  # the mask is then only a hint
        operands = [tensor for tensor in operands if tensor is not kwargs.get("attn_mask")]
    if kind == "elementwise":
        written = operands[0] if writes and operands else kwargs.get("out")
        return _odd([t for t in operands if t.dim() or t is written or where(t) != CPU], where)
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # packed sequences' sizes stay behind
        operands = [tensor for tensor in operands if tensor.is_floating_point()]
    return _odd([t for t in operands if t.numel() and (t.dim() or name == "stack")], where)


def _odd(operands: list[Any], where: Where) -> Refusal | None:
    places = [(tensor, where(tensor)) for tensor in operands]
    device = next((place for _, place in places if place not in (None, CPU)), None)
    odd = [(tensor, place) for tensor, place in places if place not in (None, device)]
    if device is None or not odd:
        return None
    return next((tensor for tensor, place in odd if place == CPU), odd[0][0]), device


def _of_index(name: str, args: tuple[Any, ...], where: Where) -> Refusal | None:
    """Indexes may be on the CPU, and one without dimensions is read as a number."""
    indexed, key = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    indexes = [item for item in key if isinstance(item, torch.Tensor) and item.dim()]
    if name == "__getitem__":
        return _odd([indexed, *(i for i in indexes if where(i) != CPU)], where)
    # Without such indexes an assignment is a copy, which may go between devices.
    values = [v for v in args[2:] if isinstance(v, torch.Tensor) and v.numel() > 1 and indexes]
    return _odd([indexed, *(i for i in indexes if where(i) != CPU), *values], where)
