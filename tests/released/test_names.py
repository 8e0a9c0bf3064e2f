"""What released programs and stores rely on: the Python names in the manual, and the presets' version ids."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from featshard.extract.recipe import make_recipe
from featshard.extract.settings import ModelSettings

ROOT = Path(__file__).parents[2]
WHERE_IT_RUNS = "workers address device precision"
# Each name, with the arguments that a program may pass by keyword.
RELEASED = {
    "pipelines.extract": "sources store preset features detector detector_weights detector_size selection boxes "
    f"backbone backbone_weights name replace {WHERE_IT_RUNS}",
    "pipelines.train": "store captions run model splits size schedule xe_epochs scst_epochs baseline seed "
    f"init lr scst_lr batch_size min_count allow_unmatched {WHERE_IT_RUNS}",
    "pipelines.caption": "runs source output split images search attention sheet beside detector_weights "
    f"backbone_weights {WHERE_IT_RUNS}",
    "pipelines.load_captioner": "runs store search detector_weights backbone_weights device precision",
    "pipelines.train_concepts": "store captions splits source words allow_unmatched device",
    "pipelines.borrow_concepts": "store lender",
    "pipelines.import_features": "files store format detector labels captions name replace",
    "pipelines.export_features": "store output format group captions",
    "pipelines.repair": "store detector_weights backbone_weights workers address device give_up",
    "pipelines.show": "store image output original labels",
    "service.serve": "store run uploads host port tls_cert tls_key detector_weights backbone_weights device precision",
    "store.FeatureStore.open": "location token cache cache_gigabytes",
    **{f"store.FeatureStore.{name}": "" for name in ("get", "get_many", "batch", "ids", "image", "names", "groups")},
    **{f"store.FeatureStore.{name}": "" for name in ("version", "failures", "refresh")},
    **{f"store.{kind}Error": "" for kind in ("Featshard", "NotFound", "AmbiguousName", "DamagedStore", "Service")},
    "captioner.config.ModelConfig": "name embedding hidden attention dropout project_regions rectify_regions "
    "normalise_features add_grid cosine_sharpness",
    "captioner.config.Schedule": "xe scst baseline max_words",
    "captioner.config.Stage": "epochs images learning_rate patience",
    "captioner.search_settings.SearchSettings": "beam nucleus n_best length_penalty no_repeat max_words seed",
    "captioner.data.load_dataset": "captions splits image_ids allow_unmatched",
    "captioner.data.read_caption_file": "path",
    "captioner.loading.FeatureDataset": "store groups images",
    "captioner.loading.collate": "",
    "captioner.metrics.Settings": "metrics",
    "captioner.metrics.evaluate": "results references settings",
    "captioner.metrics.compare": "first second references",
    "captioner.metrics.read_results": "path references",
    "captioner.metrics.ptb_tokenize": "",
    "captioner.metrics.CiderReward": "references vocabulary",
}


@pytest.mark.parametrize(("name", "arguments"), RELEASED.items())
def test_a_released_name_takes_its_arguments(name, arguments):
    found = pkgutil.resolve_name(f"featshard.{name}")
    assert callable(found)
    assert not arguments or set(arguments.split()) <= set(inspect.signature(found).parameters)


def test_every_name_in_the_manual_exists():
    text = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    imports = re.findall(r"from (featshard[\w.]+) import (.+)", text)
    names = {f"{module}.{name.strip()}" for module, listed in imports for name in listed.split(",")}
    names |= set(re.findall(r"`(featshard(?:\.\w+)+)", text))
    assert len(names) > 10
    assert all(map(pkgutil.resolve_name, names))


def version_ids(**options):
    return [version.id for version in make_recipe(ModelSettings(**options)).versions.values()]


def test_the_version_ids_of_siglip():
    """Other default words or values may change the first and the last. A new rule may not: it would also enter the
    recipes that existing stores are compared with."""
    assert version_ids() == [
        "regions-03c398734d5f",
        "grid-ce7221c471cd",
        "global-ce7221c471cd",
        "concepts-c5e4038c4c79",
    ]


def test_the_version_ids_of_compact():
    assert version_ids(preset="compact") == [
        "regions-cfdbfb0704a8",
        "grid-098a603385e8",
        "global-098a603385e8",
        "concepts-3da99c5fa54b",
    ]


@pytest.mark.parametrize(
    ("options", "regions", "concepts"),
    [
        ({}, "regions-ab8c7ad1ff04", "concepts-d08a594b335c"),
        ({"selection": "caffe", "detector_size": (800, 1333)}, "regions-2515bf1d7d73", "concepts-d7f682f5ec61"),
        ({"given_boxes": True}, "regions-ceb1fd7127ac", "concepts-c61e0c09968b"),
    ],
)
def test_the_version_ids_of_paper(tmp_path, options, regions, concepts):
    """Weights enter an id only by their digest, so an empty file can stand for them."""
    (tmp_path / "pytorch_model.bin").touch()
    (tmp_path / "objects_vocab.txt").write_text("object\n" * 1600)
    (tmp_path / "attributes_vocab.txt").write_text("attribute\n" * 400)
    weights = {"detector_weights": tmp_path, "backbone_weights": tmp_path / "pytorch_model.bin"}
    assert version_ids(preset="paper", **weights, **options) == [
        regions,
        "grid-b4dd6039894a",
        "global-b4dd6039894a",
        concepts,
    ]
