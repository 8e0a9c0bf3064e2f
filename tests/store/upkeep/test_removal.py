import itertools
import json
import pickle
import shutil
from unittest import mock

import pytest
from click.testing import CliRunner

from featshard.cli.main import main
from featshard.pipelines import remove, repair
from featshard.store import AmbiguousNameError, DamagedStoreError, FeatshardError, FeatureStore, NotFoundError
from featshard.store.backends.folder import _FolderChanges
from featshard.store.layout import logs
from featshard.store.layout.catalog import id_hashes
from featshard.store.snapshot import Failure
from featshard.store.upkeep.mirror import mirror
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.folders import extract_seeds, move, write_files
from tests.support.stores import REGIONS, add, arrays_of, assert_holds, flip, marks_of, numbered, publish, traces

SECRET = "private/secret.jpg"
MARKS = (b"secret", b"private", *marks_of(50))


@pytest.fixture
def root(tmp_path):
    return add(tmp_path / "store", numbered(0, 3), numbered(3, 6) | {SECRET: 50}, numbered(6, 9))


def assert_only_the_secret_is_gone(root):
    assert traces(root, *MARKS) == []
    store = FeatureStore.open(root)
    assert list(store) == list(numbered(0, 9))
    assert_holds(store, numbered(0, 9))
    assert not verify(root).damage


def run(*arguments, **options):
    return CliRunner().invoke(main, ["remove", *map(str, arguments)], **options)


@pytest.mark.parametrize("vacuumed", [False, True])
def test_nothing_is_left_of_an_image_that_was_edited_moved_recomputed_and_failed(tmp_path, vacuumed):
    root, folder = tmp_path / "store", tmp_path / "photos"
    write_files(tmp_path, numbered(0, 9) | {"photos/secret.jpg": 50})
    extract_seeds(folder, root)
    write_files(tmp_path, {"photos/secret.jpg": 51})
    extract_seeds(folder, root)
    move(tmp_path, "photos/secret.jpg", "private/hidden.jpg")
    extract_seeds([folder, tmp_path / "private"], root, recompute=True)
    with open_writer(root) as writer:
        writer.publish(failures=[Failure("private/hidden.jpg", str(tmp_path / "private/hidden.jpg"), "it broke")])
    if vacuumed:
        vacuum(root)
    marks = (*MARKS, b"hidden", *marks_of(51))
    assert all(traces(root, mark) for mark in (b"secret", b"hidden", b"private", marks_of(50)[0], *marks_of(51)[3:]))
    assert remove(root, "photos/secret.jpg").removed == ["private/hidden.jpg"]
    assert traces(root, *marks) == []
    assert_only_the_secret_is_gone(root)
    assert (tmp_path / "private/hidden.jpg").exists()


def test_what_a_killed_writer_left_of_it_goes_too(tmp_path):
    with open_writer(tmp_path, create=True) as writer:
        publish(writer, numbered(0, 9))
        with mock.patch.object(_FolderChanges, "commit", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
            publish(writer, {SECRET: 50})
    remove(add(tmp_path, {SECRET: 50}), SECRET)
    assert_only_the_secret_is_gone(tmp_path)


def test_only_the_files_that_held_it_are_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "PART_BYTES", 100)  # so that entries lie across parts
    root = add(tmp_path, numbered(0, 3), numbered(3, 6) | {SECRET: 50}, numbered(6, 9))
    before = set(FeatureStore.open(root).snapshot.manifest.files)
    remove(root, SECRET)
    gone = before - set(FeatureStore.open(root).snapshot.manifest.files)
    assert sum(name.endswith(".lmdb") for name in gone) == 2
    assert 4 <= sum(name.startswith("index/") for name in gone) <= 8 < len(before) / 2
    assert_only_the_secret_is_gone(root)


def test_other_ids_with_the_content_are_named_and_keep_it(root):
    add(root, {"photos/twin.jpg": 50, "photos/once.jpg": 50}, {"photos/once.jpg": 60})
    assert remove(root, SECRET).same_content == ["photos/twin.jpg"]
    assert traces(root, b"secret") == []
    assert_holds(FeatureStore.open(root), {"photos/twin.jpg": 50})
    assert remove(root, "twin").same_content == []
    assert traces(root, *MARKS) == []
    assert_holds(FeatureStore.open(root), {"photos/once.jpg": 60})


def test_a_removal_that_stops_anywhere_is_finished_by_the_next_write_or_a_rerun(root, tmp_path):
    def stopping(method):
        def step(*arguments):
            if next(steps) == last:
                raise KeyboardInterrupt
            return method(*arguments)

        return step

    outcomes = set()
    for last in itertools.count():
        copy, steps = shutil.copytree(root, tmp_path / str(last)), itertools.count()
        stops = {name: stopping(getattr(_FolderChanges, name)) for name in ("put", "delete")}
        try:
            with mock.patch.multiple(_FolderChanges, **stops):
                remove(copy, SECRET)
            break
        except KeyboardInterrupt:
            assert_holds(FeatureStore.open(copy), numbered(0, 9))
        by_rerun = shutil.copytree(copy, tmp_path / f"{last} again")
        add(copy)
        outcomes.add(had_begun := SECRET not in FeatureStore.open(copy))
        if had_begun:
            assert_only_the_secret_is_gone(copy)
        remove(by_rerun, SECRET)
        assert_only_the_secret_is_gone(by_rerun)
    assert outcomes == {False, True}


def test_a_damaged_shard_is_not_passed_off_as_erased(root):
    (shard,) = (root / name for name in traces(root, arrays_of(4)["boxes"].tobytes()))
    flip(shard, shard.read_bytes().index(arrays_of(4)["boxes"].tobytes()))
    assert "still hold their features" in run(root, SECRET, "--yes").stderr
    with pytest.raises(DamagedStoreError, match="featshard repair"):
        remove(root, SECRET)
    assert [failure.id for failure in repair(root).failures] == ["photos/4.jpg"]
    assert traces(root, *MARKS) == []


def test_open_readers_stop_answering_even_where_a_twin_keeps_the_features(root):
    reader = FeatureStore.open(add(root, {"photos/twin.jpg": 50}))
    pickled, job = pickle.dumps(reader), FeatureStore(reader.snapshot)
    assert_holds(job, numbered(0, 9))
    remove(root, [SECRET, "photos/4.jpg"])
    rest = {name: seed for name, seed in numbered(0, 9).items() if seed != 4} | {"photos/twin.jpg": 50}
    for store in (reader, pickle.loads(pickled), pickle.loads(pickle.dumps(reader))):
        assert (len(store), list(store), list(store.ids("grid")), SECRET in store) == (9, *[list(rest)] * 2, False)
        assert_holds(store, rest)
        for name in (SECRET, "photos/4.jpg"):
            with pytest.raises(NotFoundError):
                store.get(name, "regions")
    with pytest.raises(NotFoundError, match="has been removed"):
        job.get("photos/4.jpg", "regions")
    add(root, {SECRET: 51})
    assert reader.refresh()
    assert_holds(reader, {SECRET: 51})


def test_a_mirror_drops_it_at_the_next_run(root, tmp_path):
    mirror(root, copy := tmp_path / "mirror")
    shutil.copy(copy / traces(copy, marks_of(50)[3])[0], copy / "shards" / REGIONS.id / "00000099.lmdb")
    remove(root, SECRET)
    mirror(root, copy)
    assert_only_the_secret_is_gone(copy)


@pytest.mark.parametrize("name", [SECRET, "secret", "private", "private/", "/data/private", f"/data/{SECRET}"])
def test_images_are_named_by_id_short_name_folder_or_path(root, name):
    assert remove(root, name).removed == [SECRET]


def test_a_folder_is_whole_parts_of_an_id_however_its_accents_are_encoded(root):
    add(root, {"cafe\u0301/a/1.jpg": 20, "cafe\u0301/a/b/2.jpg": 21, "cafe\u0301/ab/3.jpg": 22, "cafe\u0301/a.jpg": 23})
    with pytest.raises(AmbiguousNameError, match="slash"):
        remove(root, "caf\xe9/a")
    with pytest.raises(AmbiguousNameError, match="full id"):
        remove(root, [SECRET, "1.jpg"])
    assert remove(root, "caf\xe9/a/").removed == ["cafe\u0301/a/1.jpg", "cafe\u0301/a/b/2.jpg"]
    for name in ("", "/", ".", "other/secret.jpg", "/elsewhere/private"):
        with pytest.raises(NotFoundError):
            remove(root, name)
    assert len(FeatureStore.open(root)) == 12


def test_the_name_of_an_input_that_only_failed_can_be_removed(root):
    with open_writer(root) as writer:
        writer.publish(failures=[Failure(f"photos/{x}.jpg", f"/data/photos/{x}.jpg", "empty") for x in ("bad", "own")])
    assert remove(root, "photos/own.jpg").removed == ["photos/own.jpg"]
    assert (traces(root, b"own.jpg"), len(FeatureStore.open(root).failures())) == ([], 1)


def test_a_folder_that_could_not_be_read_goes_with_its_images(root):
    with open_writer(add(root, {"photos/sub/a.jpg": 20})) as writer:
        writer.publish(failures=[Failure(x, f"/data/{x}", "it cannot be read") for x in ("photos/sub", "private/")])
    assert {SECRET, "photos/sub/a.jpg"} < set(remove(root, ["photos/sub", "private/"]).removed)
    assert FeatureStore.open(root).failures() == []
    assert_only_the_secret_is_gone(root)


@pytest.mark.parametrize("name", ["photos/1.jpg", "theirs/photos/1.jpg", "/data/theirs/photos/1.jpg"])
def test_a_second_run_does_not_take_the_image_whose_id_ends_alike(root, name):
    add(root, {"theirs/photos/1.jpg": 20})
    assert remove(root, name).removed == [name.removeprefix("/data/")]
    with pytest.raises(NotFoundError):
        remove(root, name)


def test_a_path_means_the_picture_that_is_or_was_there(tmp_path):
    write_files(tmp_path, {"photos/a.jpg": 1, "photos/b.jpg": 2, "x/photos/a.jpg": 3, "y/photos/a.jpg": 1})
    extract_seeds(tmp_path / "photos", root := tmp_path / "store")
    move(tmp_path, "photos/b.jpg", "photos/c.jpg")
    extract_seeds(tmp_path / "photos", root)
    report = remove(root, [tmp_path / "x/photos/a.jpg", tmp_path / "photos/b.jpg"])
    assert (report.removed, report.failed) == (["photos/c.jpg"], 1)
    assert remove(root, tmp_path / "y/photos/a.jpg").removed == ["photos/a.jpg"]


def test_a_path_on_a_memory_card_does_not_take_the_pictures_of_every_card(tmp_path):
    for seed, name in enumerate(("may", "june")):
        write_files(tmp_path, {"card/1.jpg": seed})
        extract_seeds(tmp_path / "card", tmp_path / "store", name=name)
    with pytest.raises(AmbiguousNameError, match=r"may/1\.jpg.*june/1\.jpg"):
        remove(tmp_path / "store", tmp_path / "card/1.jpg")


def test_every_image_can_go_and_others_come(root):
    remove(root, ["photos", "private"])
    assert (len(FeatureStore.open(root)), list(root.rglob("*.lmdb")), verify(root).damage) == (0, [], [])
    vacuum(root)
    assert_only_the_secret_is_gone(add(root, numbered(0, 9)))


def test_the_command_says_what_will_go_and_asks(root, tmp_path):
    for answer in ("n\n", ""):
        result = run(root, "secret", input=answer)
        assert (result.exit_code, SECRET in result.stderr, "Nothing was removed" in result.stderr) == (1, True, True)
        assert ("Error" in result.stderr) == (not answer)
        assert SECRET in FeatureStore.open(root)
    assert run(root).exit_code == 2
    assert run(root, "secret", input="y\n").exit_code == 0
    assert_only_the_secret_is_gone(root)
    (tmp_path / "list.csv").write_text("image\r\n1.jpg\r\n")
    result = run(root, "2.jpg", "--from-list", tmp_path / "list.csv", "--yes", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["removed"]) == (3, ["photos/1.jpg", "photos/2.jpg"])
    assert [each["id"] for each in report["failures"]] == ["image"]
    with pytest.raises(FeatshardError, match="not a feature store"):
        remove(tmp_path / "nowhere", "1.jpg")


@pytest.fixture
def sync(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source, files, **options: (write_files(tmp_path, files), extract_seeds(source, "s", **options))


@pytest.mark.parametrize(("name", "at"), [("photos/private/", "."), ("photos", "."), ("photos/private", "s")])
def test_a_folder_takes_the_files_in_it_whatever_their_ids(sync, tmp_path, monkeypatch, name, at):
    sync("photos", {"photos/private/a.jpg": 1}), sync("other", {"other/b.jpg": 2})
    sync("photos/private", {"photos/private/secret.jpg": 50})
    monkeypatch.chdir(at)
    assert remove(tmp_path / "s", name).removed == ["photos/private/a.jpg", SECRET]
    assert traces(tmp_path / "s", *MARKS) == []


@pytest.mark.parametrize("ids_from", ["photos", "disk/photos"])
def test_a_name_that_fits_two_folders_is_refused(sync, tmp_path, monkeypatch, ids_from):
    sync(ids_from, {f"{ids_from}/a.jpg": 1}), sync("photos", {"photos/b.jpg": 2}, name="june")
    with pytest.raises(AmbiguousNameError, match=r"two folders.*photos/a\.jpg.*june/b\.jpg"):
        remove("s", "photos/")
    monkeypatch.chdir("s")
    assert remove(tmp_path / "s", "photos/").removed == ["photos/a.jpg"]


@pytest.mark.parametrize("name", ["private/", "private", "./private", "HOME/private"])
def test_a_folder_takes_its_old_ids_and_leaves_the_images_that_have_moved(sync, tmp_path, name):
    sync("first", {"first/a.jpg": 49})
    move(tmp_path, "first/a.jpg", SECRET), sync("private", {}), sync("private", {SECRET: 2})
    move(tmp_path, SECRET, "photos/x.jpg"), sync("photos", {})
    name = name.replace("HOME", str(tmp_path))
    assert run("s", name, "--yes", "--keep-old-ids").exit_code == 1
    assert f"moved and stay: 1\n  {SECRET} is now photos/x.jpg" in run("s", name, "--yes").stderr
    assert traces(tmp_path / "s", b"secret", b"private", *map(bytes, id_hashes([SECRET, "secret"])[:, None])) == []
    assert FeatureStore.open("s").old_ids() == {"first/a.jpg": "photos/x.jpg"}
    assert_holds(FeatureStore.open("s"), {"first/a.jpg": 2, "photos/x.jpg": 2})
    remove("s", "x.jpg")
    assert traces(tmp_path / "s", *marks_of(2), *marks_of(49)) == []


@pytest.mark.parametrize("name", ["p/a/secret.jpg", "./p/a/secret.jpg", "secret"])
def test_it_says_when_an_old_id_found_the_image(sync, tmp_path, name):
    sync("p", {"p/a/secret.jpg": 1, "p/a/b.jpg": 2, "p/b/x.jpg": 1})
    (tmp_path / "p/a/secret.jpg").unlink(), sync("p", {})
    assert "found by an old id: 1\n  p/a/secret.jpg is now p/b/x.jpg" in run("s", name, "--yes").stderr
    assert list(FeatureStore.open("s")) == ["p/a/b.jpg"]
