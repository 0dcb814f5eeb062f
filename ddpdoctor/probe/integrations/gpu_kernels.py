"""Libraries of GPU kernels, which a job calls only because the stand-in says it has a GPU."""

from __future__ import annotations

from ..core import rewriting
from ..core.integration import Integration
from ..devices import limits

_FOLDERS = (
    "kernels triton flash_attn\\w* xformers/ops bitsandbytes apex liger_kernel cupy "
    "transformer_engine mamba_ssm causal_conv1d nvidia/dali numba/cuda"
)


INTEGRATION = Integration(
    "GPU kernels", tells={limits.KERNEL_FOLDERS: _FOLDERS.split(), rewriting.COMPILERS: ["numba"]}
)
