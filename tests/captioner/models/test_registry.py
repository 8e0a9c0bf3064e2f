import json
import subprocess
import sys
from importlib import reload

import pytest
from click.testing import CliRunner
from PIL import Image

from featshard.captioner.models.registry import MODELS, Model
from featshard.captioner.run_folder import Run
from featshard.cli import train as train_command
from featshard.pipelines import caption, load_captioner, train
from featshard.store import FeatshardError, FeatureStore
from tests.support.scenes import SCHEDULE, quick_config, subject, write_captions, write_store


@pytest.fixture
def new_family():
    MODELS["cached"] = Model("tests.captioner.models.cached_attention:CachedConfig", "One layer of attention.")
    yield reload(train_command).command
    MODELS.pop("cached", None)
    reload(train_command)


def test_a_new_family_needs_one_file_and_one_line(new_family, tmp_path, monkeypatch):
    store, run = write_store(tmp_path / "store", range(63)), tmp_path / "run"
    captions = write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))
    arguments = [store, "--captions", captions, "-o", run, "--model", "cached", "--size", "small", "--scst-epochs", 0]
    assert CliRunner().invoke(new_family, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert Run.open(run).description.model.width == 24
    first = Run.open(run).weights().read_bytes()
    history = train(store, captions, run, model="cached", size="small").history
    assert [epoch.stage for epoch in history] == ["xe"] * 14 + ["scst"]
    assert (run / "xe-weights.safetensors").read_bytes() == first

    train(store, captions, tmp_path / "lstm", model=quick_config("sda-g"), schedule=SCHEDULE, scst_epochs=0)
    for runs in (run, [run, tmp_path / "lstm"]):
        found = caption(runs, store, split="test").captions
        assert sum(subject(number) in each.caption for number, each in enumerate(found, 54)) >= 8
    features = FeatureStore.open(store)
    views = load_captioner(run, store=features).explain("scene54").words
    assert all(view.heat.max() >= 1 / 16 for view in views)
    monkeypatch.setattr(
        "featshard.pipelines.captioning.figures.original_photo", lambda *_, **__: Image.new("RGB", (9, 9))
    )
    caption(run, store, images=["scene54"], attention=tmp_path / "attention")
    assert len(list(tmp_path.glob("attention/*.png"))) == 1

    del MODELS["cached"]
    with pytest.raises(FeatshardError, match="holds the model 'cached', which this featshard lacks"):
        caption(run, store)
    (run / "run.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(FeatshardError, match=r"run\.json is damaged"):
        caption(run, store)


def test_the_help_lists_the_models_without_torch():
    program = (
        "import sys; from featshard.cli.main import main\n"
        "for arguments in (['--help'], ['train', '--help']): main(arguments, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    text = " ".join(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert all(f"{name} {model.summary}" in text for name, model in MODELS.items())
