"""Libraries of GPU kernels, which a job calls only because the stand-in says it has a GPU.

They are hidden from it. For a job that cannot do without, the commonest get a plain replacement.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from ..core import rewriting
from ..core.integration import Integration
from ..core.patching import Call, Patch, wrap
from ..devices import kernels, limits
from ..devices.context import context
from ..memory.forecast import forecast

_FOLDERS = (
    "kernels triton flash_attn\\w* xformers/ops bitsandbytes apex liger_kernel cupy "
    "transformer_engine mamba_ssm causal_conv1d nvidia/dali numba/cuda"
)
_OPTIONAL = (
    "triton flash_attn flash_attn_3 flash_attn_interface xformers liger_kernel apex "
    "transformer_engine mamba_ssm causal_conv1d"
)
_FLASH = "flash_attn.flash_attn_interface"


def _attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """Of tensors that are laid out as batch, position, head and channel."""
    if (shared := q.shape[2] // k.shape[2]) > 1:
        k, v = k.repeat_interleave(shared, 2), v.repeat_interleave(shared, 2)
    attend = sys.modules["torch"].nn.functional.scaled_dot_product_attention
    return attend(*(t.transpose(1, 2) for t in (q, k, v)), **options).transpose(1, 2).contiguous()


def _flash(packed: int) -> Call:
    """`packed` says how many of q, k and v come in one tensor."""

    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        names = {3: ["qkv"], 2: ["q", "kv"], 1: ["q", "k", "v"]}[packed]
        given = {**dict(zip([*names, "dropout_p", "softmax_scale", "causal"], args)), **kwargs}
        if not context.simulated or given.get("return_attn_probs"):
            return real(*args, **kwargs)
        *first, last = (given[name] for name in names)
        return _attention(
            *first,
            *(last.unbind(2) if packed > 1 else [last]),
            dropout_p=given.get("dropout_p", 0.0),
            scale=given.get("softmax_scale"),
            is_causal=given.get("causal", False),
        )

    return call


def _memory_efficient(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not context.simulated:
        return real(*args, **kwargs)
    given = {**dict(zip(("query", "key", "value", "attn_bias", "p", "scale"), args)), **kwargs}
    bias: Any = given.get("attn_bias")
    q, k, v = (given[name] for name in ("query", "key", "value"))
    if has_no_heads := q.dim() == 3:
        q, k, v = (t.unsqueeze(2) for t in (q, k, v))
    if hasattr(bias, "materialize"):
        shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        bias = bias.materialize(shape, dtype=q.dtype, device=q.device)
    elif bias is not None and has_no_heads:
        bias = bias.unsqueeze(1)
    result = _attention(
        q, k, v, attn_mask=bias, dropout_p=given.get("p", 0.0), scale=given.get("scale")
    )
    return result.squeeze(2) if has_no_heads else result


def _leave_models_as_they_are(module: Any) -> None:
    for name in list(vars(module)) if context.simulated else ():
        if re.fullmatch(r"_?apply_liger_kernel\w*", name):
            setattr(module, name, lambda *args, **kwargs: forecast.savers.add("Liger's kernels"))


INTEGRATION = Integration(
    "GPU kernels",
    patches={
        "devices": [
            wrap(_FLASH, "flash_attn_func", _flash(1)),
            wrap(_FLASH, "flash_attn_kvpacked_func", _flash(2)),
            wrap(_FLASH, "flash_attn_qkvpacked_func", _flash(3)),
            wrap("xformers.ops", "memory_efficient_attention", _memory_efficient),
            Patch(
                "liger_kernel.transformers.monkey_patch",
                "Liger's changes to models",
                _leave_models_as_they_are,
            ),
        ]
    },
    tells={
        kernels.OPTIONAL: _OPTIONAL.split(),
        limits.KERNEL_FOLDERS: _FOLDERS.split(),
        rewriting.COMPILERS: ["numba"],
    },
)
