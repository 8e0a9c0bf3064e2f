from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn import functional

from featshard.captioner.models.arithmetic import Arithmetic
from featshard.compute.runtime import Runtime, _cpu_has_onednn
from featshard.extract.kernels.fused import FastLinear, FusedConv
from tests.support.processors import processor_with

pytestmark = pytest.mark.skipif(not _cpu_has_onednn(), reason="needs an x86 processor")


def assert_layers_are_right(runtime):
    torch.manual_seed(0)
    shapes = (1, 8, 6, 6), (8, 8, 3, 3), (8,), (1, 8, 4, 4), (5, 8)
    x, kernel, bias, skip, rows = (torch.randn(shape) / 3 for shape in shapes)
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    check = partial(torch.testing.assert_close, check_dtype=False, atol=0.02, rtol=0.02)
    check(FusedConv(kernel, bias, runtime)(x, skip.clone()), (functional.conv2d(x, kernel, bias) + skip).relu())
    check(FastLinear(layer.weight, layer.bias, runtime).product(rows, gelu=True), functional.gelu(layer(rows)))
    arithmetic = Arithmetic(runtime.dtype)
    for _ in range(2):  # the second use packs the weight
        check(arithmetic.linear(layer, rows), layer(rows))


def test_this_torch_passes_the_probe_which_draws_no_random_numbers(cpu_precision):
    runtime, state = Runtime.choose("auto", "auto"), torch.get_rng_state()
    assert runtime.precision == cpu_precision
    assert runtime.has_onednn
    assert torch.equal(torch.get_rng_state(), state)
    with ThreadPoolExecutor() as pool:
        pool.submit(assert_layers_are_right, runtime).result()


def gone(real):
    def operator(*operands):
        raise AttributeError

    return operator


def without_gelu(real):
    def operator(x, weight, bias, *activation):
        return real(x, weight, bias, "none", [], "")

    operator.binary = real.binary
    return operator


def with_other_arguments(real):
    return lambda *operands: real(*operands[:-1])


def without_relu(real):
    return lambda *operands: real(*operands[:-3], "none", [], "")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("_reorder_linear_weight", gone),
        ("_linear_pointwise", without_gelu),
        ("_convolution_pointwise", with_other_arguments),
        ("_convolution_pointwise", without_relu),
    ],
)
def test_a_changed_operator_leads_to_the_plain_path(cpu_precision, monkeypatch, name, change):
    monkeypatch.setattr(torch.ops.mkldnn, name, change(getattr(torch.ops.mkldnn, name)))
    runtime = Runtime.choose("cpu", "auto")
    assert not runtime.has_onednn
    assert_layers_are_right(runtime)


@torch.inference_mode()
def test_the_emulation_agrees_with_torchs_own_bfloat16_kernels():
    def results():
        with torch.autocast("cpu", torch.bfloat16):
            return functional.scaled_dot_product_attention(*x), linear(x), convolution(x[0])

    torch.manual_seed(0)
    x, linear, convolution = torch.randn(3, 2, 4, 32, 16), torch.nn.Linear(16, 8), torch.nn.Conv2d(4, 8, 3)
    expected = results()
    with processor_with("bfloat16"):
        torch.testing.assert_close(results(), expected, atol=0.01, rtol=2**-7)
