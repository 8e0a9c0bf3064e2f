"""The device and number format that the models run in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featshard.compute import gpu, onednn
from featshard.compute.resources import Device, Precision, ran_out_of_memory
from featshard.store.errors import FeatshardError

MOST_STREAMS = 8
_CUDNN_LACKS_ROOM = re.compile("(?i)unable to find (an engine|a valid cuDNN \\w+)|CUDNN_STATUS_INTERNAL_ERROR")


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype  # of the heavy stages; box decoding, NMS and softmax are always float32
    saves_arithmetic: bool = False
    """Whether to skip work that almost surely changes nothing. A GPU gains more from large batches."""

    @classmethod
    def choose(cls, device: Device, precision: Precision) -> "Runtime":
        card, problem = gpu.Trial() if device == "cpu" else gpu.try_gpu()
        if device == "cuda" and not card:
            cause = f"cannot use the GPU: {problem}" if problem else "sees no GPU here"
            raise FeatshardError(f"--device cuda: PyTorch {cause}. Use --device cpu or auto.")
        fastest = torch.float16 if card else torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
        chosen = card or torch.device("cpu")
        return cls(chosen, fastest, saves_arithmetic=not card) if precision == "auto" else cls(chosen, torch.float32)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_onednn(self) -> bool:
        return self.device.type == "cpu" and _cpu_has_onednn() and onednn.works(self.dtype)

    def streams(self, cores: int, batches: int) -> int:
        """How many batches to work on at once. Cores are faster with a batch each than sharing every layer."""
        return 1 if self.on_gpu else min(cores, MOST_STREAMS, batches)

    def in_float32(self) -> "Runtime":
        return Runtime(self.device, torch.float32)

    def upload(self, arrays: list[NDArray[Any]]) -> Tensor:
        """Stack arrays on the device, through pinned memory if that is a GPU."""
        dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
        stacked = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=self.on_gpu)
        np.stack(arrays, out=stacked.numpy())
        return stacked.to(self.device, non_blocking=True)

    @contextmanager
    def settings(self, threads: int) -> Iterator[None]:
        """torch's process-wide switches, put back afterwards for the program that called us."""
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        before = torch.get_num_threads(), convolutions.fp32_precision
        torch.set_num_threads(threads)
        if self.on_gpu:
            convolutions.fp32_precision = "ieee"  # float32 stages would otherwise run in TF32's ten bits
        try:
            yield
        finally:
            torch.set_num_threads(before[0])
            convolutions.fp32_precision = before[1]


class DeviceMemoryError(FeatshardError):
    pass


@contextmanager
def memory_checked() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advice = "Free some, or use --device cpu."
        if isinstance(error, RuntimeError) and (said := _CUDNN_LACKS_ROOM.search(str(error))):
            raise DeviceMemoryError(f'cuDNN says "{said[0]}", usually for lack of GPU memory. {advice}') from None
        if not (isinstance(error, torch.OutOfMemoryError) or ran_out_of_memory(error)):
            raise
        if isinstance(error, torch.OutOfMemoryError) or re.search("CUDA|CUBLAS|CUDNN", str(error)):
            raise DeviceMemoryError(f"The GPU has too little free memory. {advice}") from None
        raise DeviceMemoryError(
            "Too little memory is free for the models. Free some, or use fewer --workers."
        ) from None


def _cpu_has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _cpu_has_bfloat16() -> bool:
    """In hardware: emulated, it is slower than float32. A torch without this private function is taken to say no."""
    return _cpu_has_onednn() and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
