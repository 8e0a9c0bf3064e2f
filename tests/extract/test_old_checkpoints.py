"""Files that `torch.save` wrote before version 1.6, as many published checkpoints are."""

import os

import pytest
import torch

from featshard.extract.checkpoints import read_tensors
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
    found = read_tensors(saved(tmp_path / "old.pth", {"model": tensors, "epoch": 3}))
    torch.testing.assert_close(found, dict(tensors), rtol=0, atol=0)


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
