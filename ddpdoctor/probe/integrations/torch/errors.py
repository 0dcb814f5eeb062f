"""How torch, and the drivers below it, word their errors."""

from __future__ import annotations

NEEDS_DEVICE = (
    r"not compiled with (CUDA|NCCL)|no NVIDIA driver|No CUDA GPUs|NVIDIA driver on your system"
    r"|Cannot access accelerator device|doesn't have NCCL|NCCL is only supported with GPUs"
    r"|not linked with support for|without ATen_cuda|with arguments from the '(CUDA|npu|Private)"
    r"|lib(cuda|cudart|cublas|cudnn|nccl|nvidia|nvrtc|hccl|ascend)\w*\.so|CUDA_HOME|\bnvcc\b"
    r"|_cuda_\w+'|dummy base class|active drivers?|CUDA driver version is insufficient"
    r"|deserialize object on a CUDA device|needs a non-CPU accelerator|NVML Shared Library"
)
BEYOND_STAND_IN = (
    r"must be (a )?(on )?(CUDA|GPU)|(not|only) (implemented|supported|available) (on|for) (the )?"
    r"(CPU|CUDA|GPU)|is_cuda|with arguments from the 'CPU' backend|cpu tensor\?|capturable"
    r"|not implemented for '(Half|BFloat16|Float8)|gloo (does not|doesn't) support"
    r"|does not support [\w ]+ on CPU|_for_cpu\b"
    r"|expected scalar type (Half|BFloat16) but|mixed dtype \(CPU\)|with Gloo|ProcessGroupGloo::"
)
# As in "Caught ValueError in DataLoader worker process 0".
FROM_A_WORKER = "DataLoader worker"
