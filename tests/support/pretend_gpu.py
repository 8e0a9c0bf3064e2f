"""A GPU in name only. Tensors keep real values on the processor, so `nonzero`, `unique` and `tolist` work,
which they do not on fake or meta tensors. Their memory is marked, and calls that CUDA would refuse fail.

It sees the calls that Python makes in this thread. It says nothing of kernels, streams or memory.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda"), torch.device("cpu")
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


class MisplacedError(AssertionError):
    pass


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_pretend_gpu", False)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _mark(tree):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(tree):
            tensor.untyped_storage().on_pretend_gpu = True
    return tree


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__ in (Tensor.device, Tensor.is_cuda, Tensor.is_cpu):
            pretended = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return pretended[function.__self__.__name__] if on_gpu(args[0]) else function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name in ("numpy", "__array__", "pin_memory") and on_gpu(args[0]):
            raise MisplacedError(f"{name} needs a tensor on the processor")
        if name == "pin_memory":
            return args[0].clone()
        if name == "_parse_to" or name in MAY_MIX:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            is_gpu = torch.device(kwargs["device"]).type == "cuda"
            if is_gpu:
                kwargs["device"] = CPU
        else:
            is_gpu = self._place(name, args, kwargs)
        if (generator := kwargs.get("generator")) and getattr(generator, "on_gpu", False) != is_gpu:
            raise MisplacedError(f"{name} has a generator of another device")
        result = function(*args, **kwargs)
        if is_gpu and name in ("as_tensor", "asarray") and isinstance(args[0], Tensor) and not on_gpu(args[0]):
            result = result.clone()
        return _mark(result) if is_gpu else result

    @staticmethod
    def _place(name, args, kwargs):
        """Whether the result is on the GPU."""
        tensors = _tensors(args, kwargs)
        if not any(map(on_gpu, tensors)):
            return False
        strays = [each for each in tensors if not on_gpu(each) and each.dim()]  # CUDA takes the processor's scalars
        if name in ("__getitem__", "__setitem__"):
            indexes = _tensors(args[1])
            is_plain_copy = name == "__setitem__" and not indexes
            if not on_gpu(args[0]) and not is_plain_copy and any(on_gpu(each) and each.dim() for each in tensors):
                raise MisplacedError(f"{name} of a tensor on the processor with one on the GPU")
            if is_plain_copy or name == "__getitem__" or not on_gpu(args[0]):  # indexes are sent over as needed
                return on_gpu(args[0])
            strays = [each for each in strays if each is args[2]]
        if strays:
            raise MisplacedError(f"{name} mixes the GPU's tensors with one of shape {tuple(strays[0].shape)}")
        return True

    @staticmethod
    def _move(name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            is_gpu, dtype = name == "cuda", None
        elif args and isinstance(args[0], Tensor):
            is_gpu, dtype = on_gpu(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            is_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        result = tensor.to(dtype or tensor.dtype, copy=copy or is_gpu != on_gpu(tensor))
        return _mark(result) if is_gpu else result


@contextmanager
def pretend_gpu():
    """Backward passes written in Python are checked too, taking their incoming gradients to be on the GPU."""
    apply = BackwardCFunction.apply

    def checked_backward(context, *gradients):
        with _Placement():
            return apply(context, *_mark(gradients))

    with (
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(BackwardCFunction, "apply", checked_backward),
        mock.patch("featshard.compute.gpu.on_gpu_thread", lambda work: work()),  # the pretence holds on one thread
        _Placement(),
    ):
        yield
