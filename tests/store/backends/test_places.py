"""A new place to keep a store is one class and one registering line."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from featshard.cli.main import main
from featshard.pipelines import extract, repair
from featshard.store import DamagedStoreError, FeatureStore
from featshard.store.backends.opening import BACKENDS
from featshard.store.backends.remote import RemoteStorage
from featshard.store.backends.storage import Changes
from featshard.store.errors import MISSING
from featshard.store.layout.logs import MOST_PARTS
from featshard.store.upkeep.mirror import mirror
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.stores import GRID, add, arrays_of, assert_holds, numbered

URL = "memory://bucket"
FILES = {}


class Memory(RemoteStorage):
    """Like a bucket, it can neither append nor rename, and its scratch folder is elsewhere."""

    def read(self, name):
        if name not in FILES:
            raise self.damaged(name, MISSING)
        return FILES[name]

    def fetch(self, pieces):
        return [self.read(piece.file)[piece.offset : piece.offset + piece.size] for piece in pieces]

    def size(self, name):
        return len(self.read(name))

    @contextmanager
    def changing(self, patience):
        with tempfile.TemporaryDirectory() as scratch:
            yield MemoryChanges(Path(scratch))


class MemoryChanges(Changes):
    def put(self, name, draft):
        FILES[name] = draft.read_bytes()
        draft.unlink()

    def commit(self, manifest):
        FILES["manifest.json"] = FILES["spare/manifest.json"] = manifest

    def delete(self, name):
        FILES.pop(name, None)

    def names(self):
        return list(FILES)


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "memory", f"{__name__}:Memory")
    monkeypatch.chdir(tmp_path)
    FILES.clear()


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_a_store_is_written_read_verified_and_vacuumed(tmp_path):
    reader = FeatureStore.open(add(URL, numbered(0, 3), numbered(3, 6)))
    FILES[f"shards/{GRID.id}/00000099.lmdb"] = b"left by a killed writer"
    report = vacuum(add(URL, {"photos/0.jpg": 50}))
    assert (report.before.shards, report.after.shards, sum(name.endswith(".lmdb") for name in FILES)) == (6, 2, 2)
    assert_holds(reader, numbered(0, 6) | {"photos/0.jpg": 50})
    assert not verify(URL).damage
    assert "6 images" in run("info", URL).stdout
    assert not list(tmp_path.iterdir())


def test_damage_is_found_and_mended():
    add(URL, numbered(0, 3))
    shard = next(name for name in FILES if name.startswith("shards/regions"))
    FILES[shard] = FILES[shard].replace(arrays_of(1)["boxes"].tobytes(), bytes(32))
    del FILES[index := next(name for name in FILES if name.startswith("index/ids"))]
    assert [(each.file, each.images) for each in verify(URL).damage] == [(index, []), (shard, ["photos/1.jpg"])]
    with pytest.raises(DamagedStoreError, match=f"{URL}/{shard}"):
        FeatureStore.open(URL).get("1", "regions")
    assert [failure.id for failure in repair(URL).failures] == ["photos/1.jpg"]
    assert not verify(URL).damage


def test_mirrors_go_both_ways(tmp_path):
    mirror(add(tmp_path / "first", numbered(0, 4)), URL)
    mirror(URL, tmp_path / "second")
    assert_holds(FeatureStore.open(tmp_path / "second"), numbered(0, 4))
    assert not verify(tmp_path / "second").damage


def test_photographs_are_extracted_into_it(photos, tmp_path):
    options = {"backbone": "resnet18.a1_in1k", "features": ["global"], "workers": 0}
    assert (extract(photos, URL, **options).extracted, extract(photos, URL).cached) == (3, 3)
    assert FeatureStore.open(URL).get("coffee", "global")["features"].shape == (512,)
    assert not list(tmp_path.iterdir())


def test_an_index_that_cannot_grow_stays_in_few_files():
    add(URL, *(numbered(seed, seed + 1) for seed in range(MOST_PARTS + 3)), versions=[GRID])
    assert sum(name.startswith("index/ids.") for name in FILES) < MOST_PARTS // 2
    assert_holds(FeatureStore.open(URL), numbered(0, MOST_PARTS + 3), [GRID])


@pytest.mark.parametrize("url", ["s3://key:secret@bucket/x", "s3:/bucket/x"])
@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} URL" for name in ("info", "verify", "vacuum", "repair", "serve")),
        "diff store URL",
        "extract PHOTOS -o URL",
        "mirror store -o URL",
        "mirror URL -o copy",
        "export store --format lxmert -o URL",
        "borrow-concepts store --from URL",
    ],
)
def test_an_unknown_scheme_is_refused(tmp_path, photos, command, url):
    add(tmp_path / "store", numbered(0, 1))
    result = run(*command.replace("URL", url).replace("PHOTOS", str(photos)).split())
    assert (result.exit_code, "s3://" in result.stderr, "secret" in result.stderr) == (1, True, False), result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"store"}


@pytest.mark.parametrize("command", ["vacuum URL", "mirror store -o URL"])
def test_a_service_is_read_only(tmp_path, command):
    add(tmp_path / "store", numbered(0, 1))
    assert "read-only" in run(*command.replace("URL", "http://127.0.0.1:1").split()).stderr
