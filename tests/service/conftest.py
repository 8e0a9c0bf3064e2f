import json
import shutil

import pytest

from featshard.pipelines import extract, train
from tests.support.scenes import SCHEDULE, quick_config
from tests.support.serving import serving

MARKUP = "<img src=x onerror=document.title='markup'>&amp;.png"


@pytest.fixture(scope="session")
def gallery(photos, tmp_path_factory):
    """A store of real photographs, of which one is gone, one has markup as its name and one failed; and a run."""
    home = tmp_path_factory.mktemp("gallery")
    folder = shutil.copytree(photos, home / "photos")
    shutil.copy(folder / "chelsea.png", folder / MARKUP)
    (folder / "<b>empty.jpg").touch()
    extract(folder, home / "store", preset="compact", backbone="resnet18.a1_in1k")
    images = [  # the two copies of one photograph must share a split
        {"filename": name, "split": "train" if index < 2 else "val", "sentences": [{"raw": f"a {word} indoors"}] * 5}
        for index, (name, word) in enumerate(
            [("astronaut.png", "woman"), ("coffee.png", "cup"), ("chelsea.png", "cup"), (MARKUP, "woman")]
        )
    ]
    (home / "captions.json").write_text(json.dumps({"images": images}))
    options = {"model": quick_config("updown"), "schedule": SCHEDULE, "scst_epochs": 0}
    train(home / "store", home / "captions.json", home / "run", **options)
    (folder / "astronaut.png").unlink()
    return home


@pytest.fixture(scope="module")
def gallery_service(gallery, tmp_path_factory):
    """On a copy of the store, which is its `root`."""
    home = tmp_path_factory.mktemp("served")
    root = shutil.copytree(gallery / "store", home / "store")
    with serving(root, "--run", gallery / "run", "--uploads", home / "uploads") as service:
        service.root, service.uploads = root, home / "uploads"
        yield service
