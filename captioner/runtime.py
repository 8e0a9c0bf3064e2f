"""The device and number format that captioners run in."""

import torch

from featshard.compute.resources import Resources
from featshard.compute.runtime import Runtime


def captioner_runtime(resources: Resources) -> Runtime:
    """Like extraction's, but in bfloat16 on a GPU too: its range needs no scaling of the loss."""
    runtime = Runtime.choose(resources.device, resources.precision)
    if runtime.dtype != torch.float16:
        return runtime
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Runtime(runtime.device, torch.bfloat16 if has_bfloat16 else torch.float32)
