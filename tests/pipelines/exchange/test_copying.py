import json
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from featshard.cli.main import main
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import Reporter, add_features, borrow_concepts, copy, remove
from featshard.pipelines.extraction.kept_uploads import work_folder
from featshard.store import AmbiguousNameError, DamagedStoreError, FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.layout import records
from featshard.store.layout.catalog import content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import ShardWriter
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.upkeep.copy import job
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.photo_stores import add_folder
from tests.support.photos import featshard, write_images
from tests.support.scenes import write_store
from tests.support.serving import TOKENS, serving
from tests.support.stores import GRID, REGIONS, add, arrays_of, assert_holds, flip, numbered

TRAINED = Path(__file__).parents[2] / "fixtures/format-1/store"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def has_trace(root, *traces):
    return any(trace in content for content in files(root).values() for trace in traces)


def holds(root, seeds, **options):
    store = FeatureStore.open(root)
    assert sorted(store) == sorted(seeds)
    assert_holds(store, seeds, **options)
    assert not verify(root).damage
    return store


def move(root, moves):
    with open_writer(root) as writer:
        catalog = writer.at_opening.catalog
        images = [catalog.entry(catalog.position(old))._replace(id=new) for old, new in moves.items()]
        writer.publish(images=images, moves=moves)


class Meanwhile(Reporter):
    """Does something once, when the first shard has been read."""

    def __init__(self, action):
        self.actions = [action]

    def progress(self, activity, done, total):
        while self.actions:
            self.actions.pop()()


def test_a_merge_keeps_each_record_once_and_a_second_run_writes_nothing():
    add("a", numbered(0, 4), numbered(4, 6)), add("b", numbered(3, 8), {"other/twin.jpg": 0})
    report = json.loads(featshard("copy", "a", "b", "-o", "both", "--json").stdout)
    assert (report["images"], report["new"], report["groups"]) == (9, 9, ["regions", "grid"])
    manifest = holds("both", numbered(0, 8) | {"other/twin.jpg": 0}).snapshot.manifest
    assert sum(shard.records for shard in manifest.shards()) == 2 * 8
    before = files("both")
    assert copy(["a", "b"], "both").new == 0
    assert files("both") == before


def test_a_subset_has_no_trace_of_the_other_images():
    add("a", numbered(0, 4) | {"private/secret.jpg": 7, "private/hidden.jpg": 8}), move("a", {"photos/3.jpg": "x.jpg"})
    with open_writer("a") as writer:
        writer.publish(failures=[Failure("private/torn.jpg", "/data/private/torn.jpg", "the file is empty")])
    Path("list.txt").write_bytes(b"\xef\xbb\xbf1.jpg\r\n\r\nphotos/2.jpg\r\nabsent.jpg\r\n")
    assert "no store has absent.jpg" in featshard("copy", "a", "-o", "b", "--from-list", "list.txt", status=3).stderr
    holds("b", numbered(1, 3))
    traces = [b"private", b"photos/3.jpg", content_digest(b"7"), arrays_of(7)["features"].tobytes()[:64]]
    assert all(has_trace("a", trace) for trace in traces)
    assert not has_trace("b", *traces)
    assert [each.id for each in copy("a", "b", images=["private"]).failures] == ["private/torn.jpg"]
    assert len(FeatureStore.open("b")) == 4
    copy("a", "b")
    assert [failure.id for failure in FeatureStore.open("b").failures()] == ["private/torn.jpg"]


def test_chosen_groups():
    copy(add("a", numbered(0, 3)), "b", features="grid")
    assert holds("b", numbered(0, 3), versions=[GRID]).groups() == ["grid"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "grids"}, "Choose from: regions, grid"),
        ({"features": ""}, "empty"),
        ({"images": ["none.jpg"]}, "names no image"),
        ({"images": []}, "names no image"),
        ({"name": "/"}, "cannot begin an id"),
        ({"feature_set": "a.b"}, "--set"),
    ],
)
def test_mistakes_leave_nothing(options, message):
    with pytest.raises(FeatshardError, match=message):
        copy(add("a", numbered(0, 2)), "b", **options)
    assert not Path("b").exists()


def test_a_name_must_mean_one_image_among_all_sources():
    add("a", {"one/1.jpg": 1}), add("b", {"two/1.jpg": 2})
    with pytest.raises(AmbiguousNameError):
        copy(["a", "b"], "c", images=["1.jpg"])
    with pytest.raises(FeatshardError, match="leave it out"):
        copy(["a", "b"], "./b")


def test_two_recipes_are_refused_and_fit_as_two_sets():
    other = replace(REGIONS, recipe={"detector": {"model": "another"}})
    add("a", numbered(0, 3)), add("b", numbered(2, 5), versions=[other, GRID])
    before = files("a")
    for sources, target in ((["a", "b"], "new"), ("b", "a")):
        with pytest.raises(ConflictError, match=r"(?s)detector\.model: generated in the first, another.*--set NAME"):
            copy(sources, target)
    assert files("a") == before
    assert not Path("new").exists()
    featshard("copy", "b", "-o", "a", "--set", "theirs")
    store = FeatureStore.open("a")
    assert store.groups() == ["regions", "grid", "theirs.regions", "theirs.grid"]
    np.testing.assert_equal(store.get("4.jpg", "theirs.regions"), arrays_of(4))
    copy("a", "one", features="theirs")
    assert FeatureStore.open("one").groups() == ["theirs.regions", "theirs.grid"]


def test_one_id_with_two_pictures_is_refused_and_has_two_ways_out():
    add("a", numbered(0, 2)), add("b", {"photos/1.jpg": 9, "photos/2.jpg": 2})
    before = files("a")
    with pytest.raises(ConflictError, match=r"(?s)different pictures under 1 id.*photos/1\.jpg.*--name.*--replace"):
        copy("b", "a")
    assert files("a") == before
    assert copy(["a", "b"], "last", replace=True).new == 3
    holds("last", numbered(0, 3) | {"photos/1.jpg": 9})
    copy("b", "a", name="theirs")
    store = holds("a", numbered(0, 2) | {"theirs/photos/1.jpg": 9, "theirs/photos/2.jpg": 2})
    assert store.image("theirs/photos/1.jpg").path == Path("/data/photos/1.jpg")
    assert copy("b", "a", replace=True).replaced == 1


def test_own_arrays_that_differ_are_a_clash():
    for root, value in (("a", 1.0), ("b", 2.0)):
        add_features(add(root, numbered(0, 2)), "mine", {"0.jpg": {"x": 0.0}, "1.jpg": {"x": value}})
    with pytest.raises(ConflictError, match="different values in mine for 1 image"):
        copy("b", "a")
    copy("b", "a", replace=True)
    assert FeatureStore.open("a").get("1.jpg", "mine")["x"] == 2
    assert copy("b", "a").bytes == 0


def follow_advice(refusal, source, target):
    options = re.search(r"on its own with (.*?--set) NAME", str(refusal.value))[1]
    featshard("copy", source, "-o", target, *options.split(), "theirs")
    return FeatureStore.open(target)


def test_own_fields_in_another_order_are_not_read_as_each_other():
    add_features(add("a", numbered(0, 1)), "mine", {"0.jpg": {"x": 1.0, "y": 2.0}})
    add_features(add("b", numbered(1, 2)), "mine", {"1.jpg": {"y": 2.0, "x": 1.0}})
    with pytest.raises(ConflictError, match="x, y in the first, and y, x in the second") as refusal:
        copy("b", "a")
    store = follow_advice(refusal, "b", "a")
    assert store.groups() == ["regions", "grid", "mine", "theirs.mine"]
    assert store.get("1.jpg", "theirs.mine") == {"x": 1, "y": 2}


def test_a_clash_in_a_further_set_has_a_way_out_and_no_set_hides_another():
    ours, theirs = (replace(REGIONS, group="dino.regions", recipe={"model": each}) for each in "ab")
    add("a", numbered(0, 2), versions=[REGIONS, ours]), add("b", numbered(0, 2), versions=[REGIONS, theirs])
    with pytest.raises(ConflictError) as refusal:
        copy("b", "a")
    assert follow_advice(refusal, "b", "a").version("theirs.regions").recipe == theirs.recipe
    with pytest.raises(FeatshardError, match="has a set dino already"):
        copy("b", "c", feature_set="dino")
    with pytest.raises(FeatshardError, match=r"dino, theirs.*--features"):
        copy("a", "c", features="dino,theirs", feature_set="new")


def test_an_old_id_never_finds_another_picture_than_in_the_source():
    add("a", numbered(0, 2)), move("a", {"photos/1.jpg": "photos/kept.jpg"}), add("a", {"photos/1.jpg": 9})
    copy("a", "subset", images=["kept.jpg"])
    assert "photos/1.jpg" not in FeatureStore.open("subset")
    assert not has_trace("subset", b"photos/1.jpg")
    remove("a", ["photos/1.jpg"]), add("a", {"photos/x.jpg": 5}), move("a", {"photos/x.jpg": "photos/y.jpg"})
    move("a", {"photos/0.jpg": "photos/x.jpg"}), move("a", {"photos/x.jpg": "photos/z.jpg"})
    copy("a", "whole")
    assert [FeatureStore.open(root).image("photos/x.jpg").id for root in ("a", "whole")] == ["photos/z.jpg"] * 2


def test_old_ids_follow_an_edit_but_not_a_strangers_picture():
    add("a", numbered(0, 2)), move("a", {"photos/1.jpg": "photos/kept.jpg"}), copy("a", "backup")
    copy(add("a", {"photos/kept.jpg": 8}), "backup", replace=True)
    assert FeatureStore.open("backup").old_ids() == {"photos/1.jpg": "photos/kept.jpg"}
    copy(add("theirs", {"photos/kept.jpg": 9}), "backup", replace=True)
    assert FeatureStore.open("backup").old_ids() == {}


def test_a_failure_goes_if_another_source_has_the_image():
    with open_writer(add("a", numbered(0, 1))) as writer:
        writer.publish(failures=[Failure(f"photos/{n}.jpg", f"/{n}.jpg", "the file is empty") for n in range(3)])
    copy(["a", add("b", numbered(1, 2))], "both")
    assert [each.id for each in FeatureStore.open("both").failures()] == ["photos/0.jpg", "photos/2.jpg"]


def test_a_removal_from_a_copy_leaves_no_digest_from_before_an_edit():
    before = FeatureStore.open(shutil.copytree(TRAINED, "a")).image("scene0")
    with open_writer("a") as writer:
        entry = writer.at_opening.catalog.entry(writer.at_opening.catalog.position(before.id))
        writer.publish(images=[entry._replace(content=content_digest(b"edited"))])
    assert before.digest in ConceptRecipe.of_store(Snapshot("a")).learned_from()
    copy("a", "b"), remove("b", [before.id])
    assert not has_trace("b", before.digest)


def test_float32_takes_the_place_of_a_rounded_record_and_never_the_reverse():
    add("rounded", numbered(0, 2), precision="bfloat16"), add("exact", numbered(0, 2))
    assert copy("rounded", "exact").bytes == 0
    copy("exact", "rounded")
    vacuum("rounded")
    assert {shard.precision for shard in Snapshot("rounded").manifest.shards()} == {"float32"}


def test_given_boxes_come_along_and_clash_like_pictures():
    given = replace(REGIONS, group="given.regions", keyed_by_boxes=True)
    for root, digest in (("a", 5), ("b", 6), ("plain", 0)):
        with open_writer(add(root, numbered(0, 1))) as writer:
            if digest:
                writer.publish(images=[writer.at_opening.catalog.entry(0)._replace(boxes_digest=digest)])
                writer.declare(given)
                shard = ShardWriter(writer.scratch, given, device="cpu", precision="float32")
                shard.add(
                    records.encode(writer.snapshot().catalog.keys(given).tobytes(), given.fields, arrays_of(digest))
                )
                writer.publish([shard.seal()])
    copy(["plain", "a", "plain"], "c")
    np.testing.assert_equal(FeatureStore.open("c").get("0.jpg", "given.regions"), arrays_of(5))
    with pytest.raises(ConflictError, match="different given boxes"):
        copy("b", "c")
    copy("b", "c", features="grid")
    copy("b", "c", replace=True)
    np.testing.assert_equal(FeatureStore.open("c").get("0.jpg", "given.regions"), arrays_of(6))


def test_a_trained_detector_comes_with_its_inputs_and_forgets_the_images_left_out():
    whole, source = ConceptRecipe.of_store(Snapshot(TRAINED)), FeatureStore.open(TRAINED)
    ids, learned = list(source), whole.learned_from()
    assert copy(TRAINED, "a", images=ids[:5], features="concepts").groups == ["regions", "grid", "concepts"]
    part = ConceptRecipe.of_store(Snapshot("a"))
    assert part.version().id == FeatureStore.open("a").version("concepts").id == whole.version().id
    assert set(part.learned_from()) == {source.image(image).digest for image in ids[:5]}
    assert not has_trace("a", *(source.image(image).digest for image in ids[5:]))
    copy(TRAINED, "b", images=ids[5:])
    copy("b", "a")
    assert ConceptRecipe.of_store(Snapshot("a")).learned_from() == learned
    copy(TRAINED, "c", feature_set="old")
    store = FeatureStore.open("c")
    assert ConceptRecipe.of_store(store.snapshot, "old.concepts").version().id == store.version("old.concepts").id
    np.testing.assert_equal(store.get(ids[0], "old.concepts"), source.get(ids[0], "concepts"))


def test_trained_concepts_follow_earlier_ones_only_if_every_image_has_them():
    trained = FeatureStore.open(TRAINED).version("concepts").id
    copy(TRAINED, write_store("earlier", range(3)))
    copy(write_store("stale", range(3)), "earlier")
    assert FeatureStore.open("earlier").version("concepts").id == trained
    add_features(write_store("both", [50]), "mine", {"scene50": {"x": 1}})
    with pytest.raises(ConflictError) as refusal:
        copy([TRAINED, write_store("more", [50])], "both")
    features, store, lender = re.search(r"--features (\S+)\. .* (\S+) --from (\S+)`", str(refusal.value)).groups()
    copy([TRAINED, "more"], "both", features=features)
    assert borrow_concepts(store, lender) == 28


def test_a_file_that_moved_in_either_store_stays_one_image():
    copy(add("a", numbered(0, 4)), "b")
    shutil.copytree("a", "stale")
    move("a", {"photos/0.jpg": "photos/first.jpg", "photos/1.jpg": "photos/2.jpg", "photos/2.jpg": "photos/1.jpg"})
    move("b", {"photos/3.jpg": "photos/last.jpg"})
    add("a", {"photos/0.jpg": 9})
    expected = {"photos/first.jpg": 0, "photos/2.jpg": 1, "photos/1.jpg": 2, "photos/last.jpg": 3, "photos/0.jpg": 9}
    for sources, target in ((["stale", "b", "a"], "new"), ("a", "b"), ("b", "a"), ("stale", "a")):
        copy(sources, target)
        assert holds(target, expected).image("photos/3.jpg").id == "photos/last.jpg"
        assert copy(sources, target).bytes == 0
    copy("a", "named", name="x", images=["last"])
    assert FeatureStore.open("named").image("x/photos/3.jpg").id == "x/photos/last.jpg"


def test_a_source_may_be_edited_and_vacuumed_meanwhile(monkeypatch):
    monkeypatch.setattr(job, "SHARDS_AT_ONCE", 1)
    add("a", numbered(0, 2), numbered(2, 4))
    copy("a", "b", reporter=Meanwhile(lambda: vacuum(add("a", {"photos/0.jpg": 8, "photos/9.jpg": 9}))))
    holds("b", numbered(0, 4) | {"photos/0.jpg": 8, "photos/9.jpg": 9})
    assert not has_trace("b", content_digest(b"0"))


@pytest.mark.parametrize("interrupted", [False, True])
def test_what_is_removed_from_the_source_meanwhile_leaves_no_trace(monkeypatch, interrupted):
    monkeypatch.setattr(job, "SHARDS_AT_ONCE", 1)
    add("a", numbered(0, 2), versions=[REGIONS])
    with suppress(ZeroDivisionError):
        copy("a", "b", reporter=Meanwhile(lambda: (remove("a", ["0.jpg"]), interrupted and 1 / 0)))
    assert has_trace("b", content_digest(b"0")) == interrupted
    copy("a", "b")
    holds("b", numbered(1, 2), versions=[REGIONS])
    assert not has_trace("b", b"photos/0.jpg", content_digest(b"0"))


def test_an_uploads_file_stays_with_the_store_that_took_it(tmp_path):
    (folder := tmp_path / "uploads").mkdir()
    (upload := folder / f"{content_digest(b'picture').hex()}.jpg").write_bytes(b"picture")
    work_folder(folder, Snapshot(add_folder("a", folder)).manifest).mkdir(parents=True)
    copy("a", "b")
    assert FeatureStore.open("b").image(upload.name).path == upload
    for root, is_kept in (("b", True), ("a", False)):
        remove(root, [upload.name])
        assert upload.exists() == is_kept


def test_an_interrupted_copy_shows_no_image_and_keeps_its_work(monkeypatch):
    monkeypatch.setattr(job, "SHARDS_AT_ONCE", 1)
    whole = copy(add("a", numbered(0, 2), numbered(2, 4)), "whole").bytes
    with pytest.raises(ZeroDivisionError):
        copy("a", "b", reporter=Meanwhile(lambda: 1 / 0))
    assert len(FeatureStore.open("b")) == 0
    assert 0 < copy("a", "b").bytes < whole
    holds("b", numbered(0, 4))


@pytest.mark.parametrize("images", [None, ["1.jpg"]])
def test_damage_is_never_copied(images):
    shard = min(Path(add("a", numbered(0, 2))).glob("shards/regions*/*"))
    flip(shard, shard.read_bytes().index(arrays_of(1)["features"].tobytes()))
    with pytest.raises(DamagedStoreError, match="repair"):
        copy("a", "b", images=images)


def test_from_a_url_and_then_with_the_real_paths(tmp_path):
    add_folder("a", write_images(tmp_path / "photos", 3))
    Path("list.txt").write_text("1.png")
    with serving("a") as service:
        featshard("copy", service.url, "-o", "b", "--from-list", "list.txt", **TOKENS)
        assert len(FeatureStore.open("b")) == 1
        featshard("copy", service.url, "-o", "b", **TOKENS)
    assert not verify("b").damage
    assert Snapshot("b").manifest.sources == (Source("photos", "/…/photos"),)
    assert copy("a", "b").bytes == 0
    copy("b", "a")
    assert [FeatureStore.open(root).image("1.png").path for root in "ab"] == [tmp_path / "photos/1.png"] * 2


@pytest.mark.parametrize("theirs_moved_too", [False, True])
def test_an_old_id_that_would_find_another_picture_is_a_clash(theirs_moved_too):
    add("a", {"photos/1.jpg": 1}), move("a", {"photos/1.jpg": "photos/dog.jpg"}), add("b", {"photos/1.jpg": 9})
    if theirs_moved_too:
        move("b", {"photos/1.jpg": "photos/cat.jpg"})
    for sources, target in ((["a", "b"], "c"), (["b", "a"], "c"), ("a", "b"), ("b", "a")):
        with pytest.raises(ConflictError, match=r"(?s)'photos/1\.jpg' finds.*dog\.jpg.*--name.*--replace"):
            copy(sources, target)
    copy(["a", "b"], "c", replace=True)
    assert_holds(FeatureStore.open("c"), {"photos/1.jpg": 1 if theirs_moved_too else 9})
    copy("b", "a", name="theirs")
    assert_holds(FeatureStore.open("a"), {"photos/1.jpg": 1, "theirs/photos/1.jpg": 9})


def test_a_name_that_one_store_has_given_to_another_file_is_no_clash():
    add("a", {"photos/1.jpg": 1}), move("a", {"photos/1.jpg": "photos/dog.jpg"}), copy("a", "backup")
    copy(add("a", {"photos/1.jpg": 9}), "backup", images=["photos/1.jpg"])
    holds("backup", {"photos/dog.jpg": 1, "photos/1.jpg": 9})


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("clash", ["id", "regions", "dino.regions"])
def test_the_commands_that_a_clash_prints_work(clash, named):
    for root, seed in (("a", 1), ("b c", 2)):
        versions = [GRID] if clash == "id" else [GRID, replace(REGIONS, group=clash, recipe={"model": root})]
        add(root, {f"photos/{0 if clash == 'id' else seed}.jpg": seed}, versions=versions)
    with pytest.raises(ConflictError) as refusal:
        copy(["a", "b c"], "team", **({"name" if clash == "id" else "feature_set": "col"} if named else {}))
    for command in str(refusal.value).partition("run:\n")[2].splitlines():
        assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0
    store, name = FeatureStore.open("team"), "col" if named else "other"
    if clash == "id":
        assert list(store) == ["photos/0.jpg", f"{name}/photos/0.jpg"]
    else:
        assert store.version(f"{name}.regions").recipe == {"model": "b c"}
        assert sum(len(list(store.ids(group))) for group in store.groups()) == 4
