import os

import pytest

from featshard.store import FeatshardError, FeatureStore
from featshard.store.outputs import Output, disown
from tests.support import stores


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_our_own_output_is_replaced_and_nothing_is_left_beside_it(folder):
    path = folder / ("a" * 250 + ".csv")
    Output(path).write(b"first")
    path.chmod(0o600)
    Output(path).write([b"sec", b"ond"])
    assert (path.read_bytes(), path.stat().st_mode & 0o777, os.listdir(folder)) == (b"second", 0o600, [path.name])


def test_other_files_and_edited_outputs_need_overwrite(folder):
    ours, theirs = folder / "ours.csv", folder / "theirs.csv"
    Output(ours).write(b"a dog")
    theirs.write_bytes(b"a dog")
    ours.write_bytes(b"a cat")
    for path, cause in ((theirs, "not known as an output"), (ours, "has changed")):
        with pytest.raises(FeatshardError, match=f"{cause}.*--overwrite"):
            Output(path)
        Output(path, overwrite=True).write(b"new")
        Output(path).write(b"newer")
        assert path.read_bytes() == b"newer"


def test_a_file_that_appears_during_the_work_is_kept(folder):
    output = Output(folder / "a.json")
    output.path.write_bytes(b"mine")
    with pytest.raises(FeatshardError, match="--overwrite"):
        output.write(b"new")
    assert (output.path.read_bytes(), os.listdir(folder)) == (b"mine", ["a.json"])


def test_a_failed_job_leaves_the_earlier_output(folder):
    def pieces():
        yield b"half"
        raise KeyboardInterrupt

    Output(folder / "a").write(b"whole")
    with pytest.raises(KeyboardInterrupt):
        Output(folder / "a").write(pieces())
    assert ((folder / "a").read_bytes(), os.listdir(folder)) == (b"whole", ["a"])


def test_links_are_written_through_and_empty_files_are_free(folder):
    (folder / "real").touch()
    (folder / "link").symlink_to("real")
    Output(folder / "link").write(b"new")
    assert (folder / "link").is_symlink()
    assert (folder / "real").read_bytes() == b"new"


def test_what_is_no_file_is_refused_even_with_overwrite(folder):
    os.mkfifo(folder / "pipe")
    for path in (folder, folder / "pipe", folder / "pipe" / "inside"):
        with pytest.raises(FeatshardError, match="not a"):
            Output(path, overwrite=True)


def test_a_folder_is_replaced_whole_but_never_with_other_things_in_it(folder):
    def write(name, **options):
        with Output(folder, folder_of=["part"], **options).draft() as draft:
            (draft / "part").mkdir()
            (draft / "part" / name).write_text(name)

    write("1")
    write("2")
    assert os.listdir(folder / "part") == ["2"]
    (folder / "part" / "mine").touch()
    with pytest.raises(FeatshardError, match="has changed"):
        write("3")
    write("3", overwrite=True)
    (folder / "thesis.tex").touch()
    with pytest.raises(FeatshardError, match=r"thesis\.tex"):
        write("4", overwrite=True)
    assert os.listdir(folder / "part") == ["3"]


def test_a_picture_of_ours_that_a_store_was_made_from_is_kept(folder, tmp_path):
    store = FeatureStore.open(stores.add(tmp_path / "store", {"photos/a.png": 7}))
    Output(folder / "a.png").write(b"7")
    with pytest.raises(FeatshardError, match="store's photographs"):
        Output(folder / "a.png", photographs_of=store)
    disown([folder / "a.png"])
    with pytest.raises(FeatshardError, match="--overwrite"):
        Output(folder / "a.png")


def test_without_a_cache_folder_outputs_are_written_and_then_kept(folder, tmp_path):
    (tmp_path / "cache").touch()
    Output(folder / "a").write(b"first")
    with pytest.raises(FeatshardError, match="--overwrite"):
        Output(folder / "a")


def test_a_url_is_not_taken_for_a_folder():
    with pytest.raises(FeatshardError, match="s3://"):
        Output("s3://bucket/a.tsv")
