import pytest
from hypothesis import settings

from tests.support.photos import sample_photos
from tests.support.shared_data import SHARED, shared

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(params=["bfloat16", "float32"])
def cpu_precision(request):
    """In this process, precision="auto" runs as on a processor whose fastest format this is."""
    from tests.support.processors import processor_with

    with processor_with(request.param):
        yield request.param


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of real photographs. Do not change it."""
    return sample_photos(tmp_path_factory.mktemp("real") / "photos")


@pytest.fixture(scope="session")
def compact_store(photos, tmp_path_factory):
    """All four groups of `photos`, with real weights. Do not change it."""
    from featshard.pipelines import extract

    store = tmp_path_factory.mktemp("compact") / "photos.store"
    extract(photos, store, preset="compact")
    return store


@pytest.fixture(scope="session")
def seeded_frcnn(tmp_path_factory):
    """A --detector-weights folder with the checkpoint that the golden files were made from."""
    import runpy
    import shutil

    import torch

    folder = tmp_path_factory.mktemp("frcnn")
    generator = runpy.run_path(str(shared("bottom-up/seeded_checkpoint.py")))
    torch.save(generator["state_dict"](), folder / "pytorch_model.bin")
    for name in ("objects_vocab.txt", "attributes_vocab.txt"):
        shutil.copyfile(SHARED / "bottom-up" / name, folder / name)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def seeded_resnet152(tmp_path_factory):
    from tests.support.seeded import save_seeded_timm

    path = save_seeded_timm("resnet152.tv_in1k", tmp_path_factory.mktemp("resnet152") / "resnet152.safetensors")
    yield path
    path.unlink()
