"""Recognise failures that come from the lack of a real device, and so are not the user's."""

from __future__ import annotations

import re
from itertools import takewhile

from ...evidence.base import Failure
from ...evidence.devices import REFUSED_AFTER_FORK
from .. import frames, state
from . import context

NEEDS_DEVICE = re.compile(
    r"not compiled with (CUDA|NCCL)|no NVIDIA driver|No CUDA GPUs|NVIDIA driver on your system"
    r"|Cannot access accelerator device|doesn't have NCCL|NCCL is only supported with GPUs"
    r"|not linked with support for|without ATen_cuda|with arguments from the '(CUDA|npu|Private)"
    r"|lib(cuda|cudart|cublas|cudnn|nccl|nvidia|nvrtc|hccl|ascend)\w*\.so|CUDA_HOME|\bnvcc\b"
    r"|_cuda_\w+'|dummy base class|active drivers?|CUDA driver version is insufficient"
    r"|deserialize object on a CUDA device|needs a non-CPU accelerator|NVML Shared Library",
    re.I,
)
_BEYOND_STAND_IN = re.compile(
    r"must be (a )?(on )?(CUDA|GPU)|(not|only) (implemented|supported|available) (on|for) (the )?"
    r"(CPU|CUDA|GPU)|is_cuda|with arguments from the 'CPU' backend|cpu tensor\?|capturable"
    r"|not implemented for '(Half|BFloat16|Float8)|gloo (does not|doesn't) support"
    r"|does not support [\w ]+ on CPU"
    r"|expected scalar type (Half|BFloat16) but|mixed dtype \(CPU\)|with Gloo|ProcessGroupGloo::"
    r"|module '(torch_npu|torch\.npu)[\w.]*' has no|No module named 'torch_npu\."
    r"|from 'torch_npu",
    re.I,
)
# Libraries of kernels, which a job calls only because the stand-in says that there is a GPU.
_KERNELS = re.compile(
    r"-packages/(kernels|triton|flash_attn\w*|xformers/ops|bitsandbytes|apex|liger_kernel|cupy"
    r"|transformer_engine|mamba_ssm|causal_conv1d|deepspeed/ops|nvidia/dali|numba/cuda)/"
)


def explain(error: BaseException) -> str:
    failure = frames.describe(error)
    headline = failure.headline[:200]
    if state.scanning and not context.simulated and REFUSED_AFTER_FORK.search(failure.message):
        return "it uses the device, which a scanning process cannot, as it is forked"
    is_out_of_memory = isinstance(error, MemoryError) or "can't allocate memory" in failure.message
    if is_out_of_memory and not state.is_loading():
        return f"it needs more memory than this machine has ({headline})"
    if failure.simulated or (context.kind and not context.simulated):
        return ""
    is_missing_shim = type(getattr(error, "obj", None)).__module__.startswith(__package__)
    is_beyond = is_missing_shim or _BEYOND_STAND_IN.search(failure.message)
    if context.simulated and (is_beyond or _is_in_kernel_library(failure)):
        return f"the stand-in accelerator cannot do what it needs ({headline})"
    if NEEDS_DEVICE.search(failure.message):
        return f"it needs a real accelerator ({headline})"
    return ""


def _is_in_kernel_library(failure: Failure) -> bool:
    below_user_code = takewhile(lambda frame: not frame.user, reversed(failure.frames))
    return any(_KERNELS.search(frame.file) for frame in below_user_code)
