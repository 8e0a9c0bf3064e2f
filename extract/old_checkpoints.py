"""Reads checkpoints that are plain pickles, giving them nothing to call but what builds arrays."""

import pickle
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
ARRAY_PARTS = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}
# Training scripts save these beside the weights. Protocol 2 names sets as Python 2 did.
PLAIN_VALUES = {
    ("collections", "Counter"): dict,
    ("__builtin__", "set"): set,
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
}
STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class ArraysOnly(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def load_old_torch_file(path: Path) -> Any:
    """What `torch.save` wrote before version 1.6, which torch 2.16 loads only if the file may run code.
    It is five pickles, and then each storage's length and values."""
    with path.open("rb") as file:
        if ArraysOnly(file).load() != TORCH_MAGIC_NUMBER:
            raise pickle.UnpicklingError("torch.save did not write it")
        _version, _system = ArraysOnly(file).load(), ArraysOnly(file).load()
        unpickler = _EmptyTensors(file, path.stat().st_size)
        saved, order = unpickler.load(), ArraysOnly(file).load()
        if sorted(order) != sorted(unpickler.storages):
            raise pickle.UnpicklingError("some tensors have no values")
        for storage in map(unpickler.storages.__getitem__, order):
            length, filled = int.from_bytes(file.read(8), "little"), file.readinto(storage.view(torch.uint8).numpy())
            if (length, filled) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError("it is cut short")
    return saved


class _EmptyTensors(ArraysOnly):
    """Its tensors are views of `storages`, which are still to be filled."""

    def __init__(self, file: BinaryIO, most_bytes: int) -> None:
        super().__init__(file)
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = most_bytes

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor.as_strided(storage, shape, strides, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return PLAIN_VALUES.get((module, name)) or super().find_class(module, name)

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, _, length, view = saved
        if key not in self.storages:
            self._bytes_left -= length * dtype.itemsize
            if self._bytes_left < 0:
                raise pickle.UnpicklingError("it is cut short")
            self.storages[key] = torch.zeros(length, dtype=dtype)
        if view:
            raise pickle.UnpicklingError("it holds views of storages, which torch gave up in 2018")
        return self.storages[key]
