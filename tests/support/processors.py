"""A processor with bfloat16, or one without, whichever this one is.

The emulation does what the hardware does: it takes bfloat16 operands, sums and applies the fused steps in float32, and
rounds the result once. Only the order of the sums differs. It replaces functions, so it holds on every thread.
Operators that it leaves alone, such as `@`, have bfloat16 kernels for every processor, which are right but slow.
"""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from featshard.compute import onednn, runtime


@contextmanager
def processor_with(precision):
    replacements = [
        (runtime, "_cpu_has_bfloat16", lambda: precision == "bfloat16"),
        (onednn, "works", cache(onednn.works.__wrapped__)),
        (torch.cuda, "device_count", lambda: 0),
    ]
    if precision == "bfloat16" and not runtime._cpu_has_bfloat16():
        replacements += [
            *((torch.ops.mkldnn, *each) for each in _emulated_onednn(torch.ops.mkldnn).items()),
            (functional, "linear", _autocasting(functional.linear)),
            (functional, "conv2d", _autocasting(functional.conv2d)),
            (functional, "scaled_dot_product_attention", _attention(functional.scaled_dot_product_attention)),
        ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


def _emulated_onednn(real):
    def pack(operator, weight, *options):
        packed = operator(weight.float(), *options)
        packed.stands_for = weight.dtype
        return packed

    def add_in_place(operator, skip, *operands):
        return skip.copy_(_rounding_once(operator, skip, *operands))

    linear = partial(_rounding_once, real._linear_pointwise)
    linear.binary = partial(_rounding_once, real._linear_pointwise.binary)
    return {
        "_reorder_convolution_weight": partial(pack, real._reorder_convolution_weight),
        "_reorder_linear_weight": partial(pack, real._reorder_linear_weight),
        "_convolution_pointwise": partial(_rounding_once, real._convolution_pointwise),
        "_convolution_pointwise_": SimpleNamespace(binary=partial(add_in_place, real._convolution_pointwise_.binary)),
        "_linear_pointwise": linear,
    }


def _rounding_once(operator, *operands, **options):
    tensors = [each for each in (*operands, *options.values()) if isinstance(each, Tensor)]
    dtypes = {getattr(each, "stands_for", each.dtype) for each in tensors}
    if torch.bfloat16 not in dtypes:
        return operator(*operands, **options)
    assert len(dtypes) == 1, f"what the hardware does with a mix of {dtypes} is not known here"
    return _converting(operator, torch.bfloat16, torch.float32)(*operands, **options).bfloat16()


def _converting(function, source, target):
    def convert(each):
        return each.to(target) if isinstance(each, Tensor) and each.dtype == source else each

    return lambda *operands, **options: function(*map(convert, operands), **{k: convert(v) for k, v in options.items()})


def _under_autocast(function):
    def call(*operands, **options):
        if not torch.is_autocast_enabled("cpu"):
            return function(*operands, **options)
        with torch.autocast("cpu", enabled=False):
            return _converting(function, torch.float32, torch.bfloat16)(*operands, **options)

    return call


def _autocasting(function):
    return _under_autocast(partial(_rounding_once, function))


def _attention(real):
    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
        is_plain = attn_mask is None and not (dropout_p or is_causal or any(options.values()))
        if not is_plain or {query.dtype, key.dtype, value.dtype} != {torch.bfloat16}:
            return real(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)
        scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        # torch's kernel rounds the weights for the second product, and divides by their sum afterwards.
        return (weights.bfloat16().float() @ value.float() / weights.sum(-1, keepdim=True)).bfloat16()

    return _under_autocast(attention)
