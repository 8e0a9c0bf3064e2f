import pytest

from featshard.extract import cache, weights
from featshard.extract.weights import ModelFile, WeightsError


def test_large_weights_are_hashed_once_and_damage_is_still_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SLOW_TO_HASH", 1)
    monkeypatch.setattr(cache, "cache_folder", lambda topic: tmp_path / topic)
    for name, content in (("first", "weights"), ("copy", "weights"), ("damaged", "weighs?")):
        (tmp_path / name).write_text(content)
    file = ModelFile.at(tmp_path / "first")
    assert file.here() == tmp_path / "first"
    with pytest.raises(WeightsError, match="is damaged"):
        ModelFile(tmp_path / "damaged", file.sha256).here()
    monkeypatch.setattr(weights, "file_sha256", None)
    assert ModelFile(tmp_path / "copy", file.sha256).here() == tmp_path / "copy"
