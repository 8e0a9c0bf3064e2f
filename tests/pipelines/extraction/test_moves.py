import os
import shutil
from unittest import mock

import pytest
from click.testing import CliRunner

from featshard.captioner.data import load_dataset
from featshard.cli.main import main
from featshard.pipelines import copy, remove
from featshard.pipelines.extraction import job
from featshard.store import FeatshardError, FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from tests.support.folders import extract_seeds, move, without_networks, write_files
from tests.support.stores import assert_holds, marks_of, numbered, traces

FILES = {"photos/a.jpg": 1, "photos/b.jpg": 2, "photos/sub/c.jpg": 3}


@pytest.fixture
def home(tmp_path):
    write_files(tmp_path, FILES)
    sync(tmp_path)
    return tmp_path


def sync(home, *folders, **options):
    return extract_seeds([home / each for each in folders or ["photos"]], home / "store", **options)


def assert_lists(home, files, old_ids=None):
    store = FeatureStore.open(home / "store")
    assert (list(store), store.old_ids()) == (list(files), old_ids or {})
    assert_holds(store, files | {old: files[new] for old, new in store.old_ids().items()})


def test_a_renamed_file_keeps_its_place_and_its_old_names(home):
    move(home, "photos/a.jpg", "photos/new/x.jpg")
    report = sync(home)
    assert (report.moved, report.new, report.extracted, report.deleted) == (1, 0, 0, [])
    move(home, "photos/new/x.jpg", "photos/y.jpg")
    sync(home)
    vacuum(home / "store")
    files = {"photos/y.jpg": 1, "photos/b.jpg": 2, "photos/sub/c.jpg": 3}
    assert_lists(home, files, dict.fromkeys(["photos/a.jpg", "photos/new/x.jpg"], "photos/y.jpg"))
    assert {FeatureStore.open(home / "store").image(name).id for name in ("a", "x.jpg", "new/x")} == {"photos/y.jpg"}
    move(home, "photos/y.jpg", "photos/a.jpg")
    sync(home)
    assert_lists(home, FILES, dict.fromkeys(["photos/new/x.jpg", "photos/y.jpg"], "photos/a.jpg"))


def test_a_renamed_top_folder_with_copies_in_it(home):
    write_files(home, twins := {"photos/sub/a.jpg": 1, "photos/twin.jpg": 1})
    sync(home)
    move(home, "photos", "pictures")
    assert sync(home, "pictures").moved == 5
    renamed = {name: name.replace("photos", "pictures") for name in FILES | twins}
    assert_lists(home, {renamed[name]: seed for name, seed in (FILES | twins).items()}, renamed)
    assert FeatureStore.open(home / "store").image("b.jpg").path == home / "pictures/b.jpg"


@pytest.mark.parametrize("as_on_a_mac", [False, True])
def test_decomposed_and_composed_accents(tmp_path, as_on_a_mac):
    write_files(tmp_path, {(old := "photos/cafe\u0301.jpg"): 1})
    sync(tmp_path)
    move(tmp_path, old, new := "photos/caf\xe9.jpg")
    if as_on_a_mac:  # where the old spelling still opens the file, but is not listed
        (tmp_path / old).hardlink_to(tmp_path / new)
    sync(tmp_path, new)
    assert_lists(tmp_path, {new: 1}, {old: new})


def test_old_ids_follow_the_picture_through_a_swap_a_chain_and_a_new_file(home):
    move(home, "photos/a.jpg", "photos/x.jpg")
    sync(home)
    write_files(home, {"photos/x.jpg": 2, "photos/b.jpg": 1})
    assert sync(home).moved == 2
    assert_lists(home, {"photos/b.jpg": 1, "photos/x.jpg": 2, "photos/sub/c.jpg": 3}, {"photos/a.jpg": "photos/b.jpg"})
    write_files(home, {"photos/z.jpg": 2, "photos/x.jpg": 1, "photos/b.jpg": 4})
    report = sync(home)
    assert (report.moved, report.new, report.replaced, report.extracted) == (2, 1, 0, 1)
    files = {"photos/x.jpg": 1, "photos/z.jpg": 2, "photos/sub/c.jpg": 3, "photos/b.jpg": 4}
    assert_lists(home, files, {"photos/a.jpg": "photos/x.jpg"})


def test_removing_a_name_twice_does_not_hit_the_image_that_had_it_before(home):
    move(home, "photos/a.jpg", "photos/x.jpg")
    sync(home)
    write_files(home, {"photos/a.jpg": 9})
    sync(home)
    assert remove(home / "store", "photos/a.jpg").removed == ["photos/a.jpg"]
    with pytest.raises(FeatshardError, match="has no image"):
        remove(home / "store", "photos/a.jpg")
    assert traces(home / "store", b"photos/a.jpg", *marks_of(9)) == []
    assert_lists(home, {"photos/x.jpg": 1, "photos/b.jpg": 2, "photos/sub/c.jpg": 3})


def test_a_copy_is_another_image_until_the_first_file_goes(home):
    write_files(home, {"backup/a.jpg": 1})
    assert sync(home, "backup").moved == 0
    (home / "captions.csv").write_text("image,caption,split\nphotos/a.jpg,a dog,test\nbackup/a.jpg,a pup,train\n")
    (home / "photos/a.jpg").unlink()
    assert sync(home, "backup").moved == 1
    (image,) = load_dataset(home / "captions.csv", store=FeatureStore.open(home / "store")).images
    assert (image.id, image.split, image.texts) == ("backup/a.jpg", "test", ("a dog", "a pup"))


def test_the_next_run_finishes_a_move_that_was_interrupted(home):
    move(home, "photos/a.jpg", "photos/x.jpg")
    with mock.patch.object(job, "join_vanished", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        sync(home)
    assert sync(home, prune=True).pruned == 0
    assert_lists(home, {"photos/x.jpg": 1, "photos/b.jpg": 2, "photos/sub/c.jpg": 3}, {"photos/a.jpg": "photos/x.jpg"})


def test_deleted_files_are_reported_and_only_pruned_on_request(home):
    (home / "photos/a.jpg").unlink()
    assert sync(home, "photos/sub", "photos/b.jpg", prune=True).deleted == []
    with without_networks():
        said = CliRunner().invoke(main, ["extract", str(home / "photos"), "-o", str(home / "store")]).stderr
    assert "deleted: 1. --prune removes them from the store.\n  photos/a.jpg" in said
    assert_lists(home, FILES)
    report = sync(home, ".", prune=True)
    assert (report.deleted, report.pruned) == (["photos/a.jpg"], 1)
    assert traces(home / "store", b"a.jpg", *marks_of(1)) == []


@pytest.mark.parametrize("state", ["missing", "empty", "marked", "dangling", "unreadable"])
@pytest.mark.parametrize("folder", ["photos/sub", "photos"])
def test_a_folder_that_may_only_be_unmounted_is_never_pruned(home, folder, state):
    shutil.rmtree(home / folder)
    write_files(home, {"other/d.jpg": 4} | ({f"{folder}/.not-mounted": 0} if state == "empty" else {}))
    if state == "marked":
        write_files(home, {f"{folder}/NOT_MOUNTED": 0, f"{folder}/lib/Thumbs.db": 0})
    if state in ("dangling", "unreadable"):  # a link to itself cannot be read even by root
        (home / folder).symlink_to(home / ("nowhere" if state == "dangling" else folder))
    report = sync(home, ".", prune=True)
    assert (report.deleted, report.out_of_reach) == ([], [name for name in FILES if name.startswith(folder)])
    assert report.lost_folders == [str(home / folder)]
    assert_holds(FeatureStore.open(home / "store"), FILES)


def test_an_unmounted_disks_photograph_is_not_taken_for_its_copy_and_pruned_with_it(home):
    write_files(home, {"laptop/a.jpg": 1, "laptop/d.jpg": 4})
    sync(home, "laptop")
    move(home, "photos", ".unplugged")
    assert sync(home, "laptop").moved == 0
    (home / "laptop/a.jpg").unlink()
    assert sync(home, "laptop", prune=True).deleted == ["laptop/a.jpg"]
    assert_lists(home, FILES | {"laptop/d.jpg": 4})


def test_a_folder_that_was_copied_and_later_deleted_has_moved(home):
    shutil.copytree(home / "photos", home / "pictures")
    sync(home, "pictures")
    shutil.rmtree(home / "photos")
    assert sync(home, "pictures").moved == 3


def test_what_a_renamed_top_folder_left_behind_is_reported_until_it_is_removed(home):
    move(home, "photos", "pictures")
    (home / "pictures/a.jpg").unlink()
    for _ in range(2):
        report = sync(home, "pictures", prune=True)
        assert (report.pruned, report.out_of_reach) == (0, ["photos/a.jpg"])
        vacuum(home / "store")
    assert remove(home / "store", report.lost_folders).removed == ["photos/a.jpg"]
    assert sync(home, "pictures").out_of_reach == []


@pytest.mark.parametrize(("folder", "name"), [("sub", "mine"), (os.fsdecode(b"caf\xe9"), None)])
def test_a_deleted_file_is_found_from_its_subfolder_whatever_the_names(tmp_path, folder, name):
    write_files(tmp_path, {f"photos/{folder}/{x}.jpg": x for x in (1, 2)} | {f"photos/{folder}2/3.jpg": 3})
    sync(tmp_path, name=name)
    for each in (f"{folder}/1.jpg", f"{folder}2/3.jpg"):
        (tmp_path / "photos" / each).unlink()
    report = sync(tmp_path, f"photos/{folder}", prune=True)
    assert ([each[-6:] for each in report.deleted], report.out_of_reach) == (["/1.jpg"], [])


def test_the_old_ids_of_an_overwritten_picture_find_no_other(tmp_path):
    write_files(tmp_path, numbered(1, 4))
    sync(tmp_path)
    move(tmp_path, "photos", "album")
    sync(tmp_path, "album")
    for seed in (2, 3):  # the first is deleted, and the rest are renumbered
        move(tmp_path, f"album/{seed}.jpg", f"album/{seed - 1}.jpg")
    sync(tmp_path, "album")
    store = FeatureStore.open(tmp_path / "store")
    assert "photos/1.jpg" not in store
    assert_holds(store, numbered(2, 4) | {"album/1.jpg": 2, "album/2.jpg": 3})
    assert [store.first_id(each) for each in store] == list(numbered(2, 4))


def test_old_ids_do_not_find_the_picture_that_replaced_theirs(home):
    move(home, "photos/a.jpg", "photos/x.jpg")
    sync(home)
    write_files(home, {"other/photos/x.jpg": 9})
    sync(home, "other/photos", replace=True)
    assert_lists(home, {"photos/x.jpg": 9, "photos/b.jpg": 2, "photos/sub/c.jpg": 3})


def test_the_photographs_of_an_earlier_card_are_not_pruned(tmp_path):
    write_files(tmp_path, {"card/1.jpg": 1, "card/2.jpg": 2})
    sync(tmp_path, "card", name="may")
    shutil.rmtree(tmp_path / "card")
    write_files(tmp_path, {"card/3.jpg": 3})
    assert [sync(tmp_path, "card", name=name, prune=True).deleted for name in ("june", None)] == [[], []]


def test_a_list_chooses_among_the_sources(tmp_path):
    write_files(tmp_path, FILES | {"photos/sub/d.jpg": 4})
    (listing := tmp_path / "list.txt").write_text(f"a.jpg\nsub/c\n{tmp_path}/photos/sub/d.jpg\nother/b.jpg\n")
    report = sync(tmp_path, from_list=listing, name="mine")
    assert ([each.id for each in report.failures], report.failed) == (["other/b.jpg"], 1)
    assert_lists(tmp_path, {"mine/a.jpg": 1, "mine/sub/c.jpg": 3, "mine/sub/d.jpg": 4})
    with pytest.raises(FeatshardError, match="cannot go with --from-list"):
        sync(tmp_path, from_list=listing, prune=True)
    listing.write_text("z.jpg")
    with pytest.raises(FeatshardError, match="names no file"):
        sync(tmp_path, from_list=listing)


@pytest.mark.parametrize("steps", [["mine col"], ["col", "mine"], ["mine", "col"], ["col mine"]])
def test_a_colleagues_files_at_the_same_path_are_neither_pruned_nor_overwritten(tmp_path, steps):
    theirs = {"photos/theirs.jpg": 8, "photos/trip/d.jpg": 9, "photos/twin.jpg": 2}
    for store, files in (("col", theirs), ("mine", FILES)):
        shutil.rmtree(tmp_path / "photos", ignore_errors=True)
        write_files(tmp_path, files)
        extract_seeds(tmp_path / "photos", tmp_path / store)
    for step in steps:
        copy([tmp_path / each for each in step.split()], tmp_path / "team")
    copy(tmp_path / "team", tmp_path / "store")
    (tmp_path / "photos/a.jpg").unlink()
    report = sync(tmp_path, prune=True)
    assert (report.deleted, report.never_seen, report.lost_folders) == (["photos/a.jpg"], list(theirs), [])
    write_files(tmp_path, {"photos/theirs.jpg": 7})
    with pytest.raises(FeatshardError, match="came from a store that was copied"):
        sync(tmp_path)
    assert_holds(FeatureStore.open(tmp_path / "store"), theirs)
    write_files(tmp_path, {"photos/theirs.jpg": 8})
    sync(tmp_path)
    (tmp_path / "photos/theirs.jpg").unlink()
    assert sync(tmp_path, prune=True).deleted == ["photos/theirs.jpg"]


def test_a_backup_prunes_as_its_source_would(home):
    (home / "photos/a.jpg").unlink()
    copy(home / "store", home / "backup")
    (home / "photos/b.jpg").unlink()
    assert extract_seeds(home / "photos", home / "backup", prune=True).deleted == ["photos/a.jpg", "photos/b.jpg"]


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_single_file_gets_the_id_that_its_stored_folder_would_give(tmp_path, name):
    write_files(tmp_path, {"photos/2026/cat.jpg": 1})
    sync(tmp_path, name=name)
    move(tmp_path, "photos/2026/cat.jpg", "photos/2026/kitty.jpg")
    sync(tmp_path, "photos/2026/kitty.jpg", name=name)
    top = name or "photos"
    assert_lists(tmp_path, {f"{top}/2026/kitty.jpg": 1}, {f"{top}/2026/cat.jpg": f"{top}/2026/kitty.jpg"})
    with pytest.raises(FeatshardError, match="give it a folder"):
        sync(tmp_path, "photos/2026/kitty.jpg", prune=True)
