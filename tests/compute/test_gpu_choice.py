"""Cards that do not work, and cuDNN's ways of running out of memory. These need no GPU."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from featshard.compute import gpu
from featshard.compute.runtime import DeviceMemoryError, Runtime, memory_checked
from featshard.pipelines import Reporter, extract
from featshard.store import FeatshardError
from tests.support.photos import QUICK, write_images


@pytest.fixture
def card_without_kernels(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider passing…")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu, "_computing_device", fail)


def test_auto_leaves_a_card_that_cannot_compute_and_says_why(card_without_kernels, tmp_path):
    reporter, said = Reporter(), []
    reporter.message = said.append
    assert extract(write_images(tmp_path / "photos", 1), tmp_path / "store", reporter=reporter, **QUICK).extracted == 1
    assert "Computing on the CPU, because PyTorch cannot use the GPU: CUDA error: no kernel image is available." in said


def test_asking_for_such_a_card_is_an_error_with_the_cause(card_without_kernels):
    with pytest.raises(FeatshardError, match=r"cannot use the GPU: CUDA error: no kernel image is available\. Use"):
        Runtime.choose("cuda", "auto")
    assert gpu.describe_choice("cpu") is None


def test_all_callers_share_one_thread():
    with ThreadPoolExecutor(4) as callers:
        assert len(set(callers.map(gpu.on_gpu_thread, [threading.current_thread] * 20))) == 1


def test_a_failed_batch_lets_go_of_its_tensors():
    held = []

    def fail():
        held.append(weakref.ref(batch := torch.ones(3)))
        raise torch.OutOfMemoryError(len(batch))

    with pytest.raises(torch.OutOfMemoryError) as failure:
        gpu.on_gpu_thread(fail)
    assert (failure.value.args, held[0]()) == ((3,), None)


@pytest.mark.parametrize(
    "said",
    [
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    ],
)
def test_cudnn_without_memory_halves_the_batch(said):
    with pytest.raises(DeviceMemoryError, match="GPU"), memory_checked():
        raise RuntimeError(said)
