"""Files that `torch.save` wrote before version 1.6, as many published checkpoints are."""

import os
from collections import Counter

import pytest
import torch
from transformers import AutoModel, ViTConfig, ViTModel

from featshard.extract.checkpoints import load_pretrained, read_tensors
from featshard.extract.old_checkpoints import STORAGE_TYPES
from featshard.extract.weights import WeightsError


def saved(path, content):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_every_kind_of_tensor_comes_back(tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    tensors = torch.nn.BatchNorm1d(3).state_dict()
    tensors |= {"whole": whole, "view": whole.T[1:, ::2], "empty": torch.zeros(0, 3), "own": torch.nn.Parameter(whole)}
    tensors |= {name: whole.to(dtype) for name, dtype in STORAGE_TYPES.items()}
    others = {"epoch": 3, "milestones": Counter([3, 5]), "frozen": {"a"}, "shape": whole.shape, "device": whole.device}
    found = read_tensors(saved(tmp_path / "old.pth", {"model": tensors} | others))
    torch.testing.assert_close(found, dict(tensors), rtol=0, atol=0)


def test_a_model_of_transformers_loads_from_one(tmp_path):
    model = ViTModel(ViTConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=8, image_size=32))
    model.save_pretrained(tmp_path)
    saved(tmp_path / "pytorch_model.bin", read_tensors(tmp_path / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()
    for kind in (ViTModel, AutoModel):
        torch.testing.assert_close(load_pretrained(kind, tmp_path)[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = saved(path := tmp_path / "old.pth", {"a": torch.ones(5), "b": torch.ones(200)}).read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(WeightsError, match=r"old\.pth is damaged"):
            read_tensors(path)


def test_it_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(WeightsError, match=r"it asks for \w+\.mkdir"):
        read_tensors(saved(tmp_path / "old.pth", {"a": MakesFolder()}))
    assert not (tmp_path / "made").exists()
