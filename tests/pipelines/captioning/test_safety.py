"""A caption job loses no file, gives no image another's caption, and draws every letter."""

import json

import pytest
from click.testing import CliRunner

from featshard.captioner.caption_files import Caption
from featshard.cli.caption import command
from featshard.pipelines import caption, remove, train
from featshard.pipelines.captioning.ensemble import Ensemble
from featshard.store import FeatshardError
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.records import encode
from featshard.store.layout.shards import ShardWriter
from featshard.store.writer import open_writer
from tests.support.photos import write_image
from tests.support.scenes import SCHEDULE, quick_config, scene, versions, write_captions, write_store


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    world = write_store(home / "store", range(12)), write_captions(home / "captions.json", range(9), range(9, 12), [])
    train(*world, home / "run", model=quick_config("sda-g"), schedule=SCHEDULE, xe_epochs=4, scst_epochs=0)
    return home / "run"


@pytest.fixture(autouse=True)
def own_notes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def store_of(folder, names):
    """Real photographs, with generated features."""
    source, version = Source("photos", str(folder / "photos")), versions({"model": "generated"})[2]
    with open_writer(folder / "store", create=True) as writer:
        writer.declare(version)
        shard, entries = ShardWriter(writer.scratch, version, device="cpu", precision="float32"), []
        for number, name in enumerate(names):
            key = content_digest(write_image(folder / "photos" / name, number).read_bytes())
            shard.add(encode(key, version.fields, scene(number)["global"]))
            entries.append(ImageEntry(f"photos/{name}", source, key, 0, 48, 32))
        writer.publish([shard.seal()], entries)
    return folder / "store"


def test_corrections_and_references_are_replaced_only_on_request(run, tmp_path):
    store, table, references = store_of(tmp_path, ["a.png"]), tmp_path / "out.csv", tmp_path / "refs.json"
    for _ in range(2):
        caption(run, store, table)
    ours = table.read_bytes()
    table.write_bytes(ours.replace(b"a.png,", b"a.png,surely "))
    references.write_text('[\n{"image_id":139,"caption":"a dog"}\n]\n')
    for precious in (table, references):
        before = precious.read_bytes()
        with pytest.raises(FeatshardError, match="--overwrite"):
            caption(run, store, precious)
        assert precious.read_bytes() == before
    assert CliRunner().invoke(command, [str(run), str(store), "-o", str(table), "--overwrite"]).exit_code == 0
    assert table.read_bytes() == ours


def test_pictures_replace_only_our_own(run, tmp_path):
    store, photo = store_of(tmp_path, ["a.png"]), tmp_path / "photos" / "a.png"
    theirs = write_image(tmp_path / "attention" / "photos%2Fa.png.png", 5)
    before = photo.read_bytes(), theirs.read_bytes()
    for source, pictures in (
        (photo, {"sheet": photo}),
        (store, {"sheet": photo}),
        (store, {"attention": theirs.parent}),
    ):
        with pytest.raises(FeatshardError, match="--overwrite"):
            caption(run, source, tmp_path / "out.csv", **pictures)
    assert (photo.read_bytes(), theirs.read_bytes()) == before
    assert not (tmp_path / "out.csv").exists()
    for overwrite in (True, False):
        caption(run, store, attention=theirs.parent, sheet=tmp_path / "sheet.png", overwrite=overwrite)
    assert theirs.read_bytes() != before[1]


def test_long_names_that_end_alike_get_a_picture_each(run, tmp_path):
    store = store_of(tmp_path, [f"{folder}/{'é' * 50}.png" for folder in "ab"])
    caption(run, store, attention=tmp_path / "attention")
    assert len(list((tmp_path / "attention").iterdir())) == 2


def test_a_changed_photograph_fails_instead_of_getting_its_old_caption(run, tmp_path):
    store, output = store_of(tmp_path, ["edited.png", "gone.png", "same.png"]), tmp_path / "out.jsonl"
    write_image(tmp_path / "photos" / "edited.png", 99)
    (tmp_path / "photos" / "gone.png").unlink()
    report = caption(run, store, output)
    assert (report.captioned, [failure.id for failure in report.failures]) == (2, ["photos/edited.png"])
    assert "featshard extract" in report.failures[0].reason
    assert [json.loads(line)["image"] for line in output.read_text().splitlines()] == [
        "photos/gone.png",
        "photos/same.png",
    ]
    alone = caption(run, store, images=["edited"], sheet=tmp_path / "sheet.png")
    assert (alone.captions, alone.failed) == ([], 1)


def test_a_split_reaches_into_another_folder_only_on_request(run, tmp_path):
    store = write_store(tmp_path / "store", range(12), folder="holiday")
    with pytest.raises(FeatshardError, match=r"3 images of the run's val split are not here.*--ignore-folders"):
        caption(run, store, split="val")
    found = caption(run, store, split="val", ignore_folders=True).captions
    assert {each.image for each in found} == {f"holiday/scene{number}.jpg" for number in (9, 10, 11)}


def test_a_split_goes_on_without_a_removed_image(run, tmp_path):
    remove(store := write_store(tmp_path / "store", range(12)), ["scene10"])
    report = caption(run, store, split="val")
    assert (report.captioned, [each.id for each in report.failures]) == (2, ["scenes/scene10.jpg"])


@pytest.mark.filterwarnings("error:Glyph")
def test_pictures_draw_every_script_that_some_font_has(run, tmp_path, monkeypatch):
    text = "bär café кошка の"  # the last is not in DejaVu Sans, but in STIX, which comes with Matplotlib
    monkeypatch.setattr(Ensemble, "caption", lambda self, store, ids, _: [Caption(image, text, -1.0) for image in ids])
    caption(run, store_of(tmp_path, ["a.png"]), attention=tmp_path / "attention", sheet=tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").exists()
