import base64
import json
import subprocess
import zipfile

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from featshard.pipelines import Reporter, caption, export_features, import_features, train, train_concepts
from featshard.pipelines.exchange import importing
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.formats import FORMATS, tsv
from tests.support.photos import featshard
from tests.support.scenes import SCHEDULE, quick_config, scene, subject, write_captions, write_store
from tests.support.shared_data import shared

RELEASED = "data/formats/bottom_up_trainval_resnet101_faster_rcnn_genome_36_10rows.tsv"


def row(name, seed=0, width=48):
    random = np.random.default_rng(seed)
    arrays = (base64.b64encode(random.random((3, size), np.float32).tobytes()) for size in (4, width))
    return b"\t".join([str(name).encode(), b"640", b"480", b"3", *arrays])


def table(path, *lines, end=b"\n"):
    path.write_bytes(b"".join(line + end for line in lines))
    return path


def contents(root):
    store = FeatureStore.open(root)
    return {image: (store.image(image)[1:3], store.get(image, "regions")) for image in store}


@pytest.mark.parametrize("format", FORMATS)
def test_the_released_rows_go_in_and_out(tmp_path, format):
    featshard("import", shared(RELEASED), "--format", "bottom-up", "-o", tmp_path / "first")
    featshard("export", tmp_path / "first", "--format", format, "-o", tmp_path / "out")
    report = featshard("import", tmp_path / "out", "--format", format, "-o", tmp_path / "second", "--json")
    assert json.loads(report.stdout)["imported"] == 10
    found = contents(tmp_path / "second")
    for line in shared(RELEASED).read_text().splitlines():
        image, width, height, _, boxes, features = line.split("\t")
        size, regions = found[image]
        assert size == (int(width), int(height))
        assert regions["boxes"].tobytes() == base64.b64decode(boxes)
        assert regions["features"].tobytes() == np.frombuffer(base64.b64decode(features), "<f4").astype("<f2").tobytes()


def test_exports_have_the_layouts_that_other_loaders_expect(tmp_path):
    store, regions = write_store(tmp_path / "store", [4, 7]), scene(7)["regions"]
    images = [{"filename": f"scene{n}.jpg", "split": "val", "imgid": 100 + n, "sentences": []} for n in (7, 9)]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images}))
    for format in FORMATS:
        report = export_features(store, tmp_path / format, format=format, captions=tmp_path / "captions.json")
        assert (report.exported, report.left_out, report.failures[0].id) == (1, 1, "scene9.jpg")
    assert (tmp_path / "bottom-up").read_text().startswith("107\t100\t100\t3\t")
    name, _, _, labels, _, attributes, *_ = (tmp_path / "lxmert").read_text().split("\t")
    assert name == "scene7"
    assert np.frombuffer(base64.b64decode(labels), "<i8").tolist() == [1, 1, 1]
    assert np.frombuffer(base64.b64decode(attributes), "<i8").tolist() == [-1, -1, -1]
    features = np.load(tmp_path / "npz/cocobu_att/107.npz")["feat"]
    assert features.dtype == np.float32
    np.testing.assert_equal(features, regions["features"])
    np.testing.assert_allclose(np.load(tmp_path / "npz/cocobu_fc/107.npy"), features.mean(axis=0), rtol=1e-6)
    with h5py.File(tmp_path / "hdf5") as file:
        np.testing.assert_equal(file["107_features"][()], features)
    import_features(tmp_path / "npz/cocobu", tmp_path / "back", format="npz", captions=tmp_path / "captions.json")
    assert list(FeatureStore.open(tmp_path / "back")) == ["scene7.jpg"]
    with pytest.raises(FeatshardError, match="exists"):
        export_features(store, tmp_path / "captions.json", format="lxmert")


def test_lxmert_has_height_first_and_labels_with_names(tmp_path):
    import_features(table(tmp_path / "in.tsv", row(1)), tmp_path / "plain", format="bottom-up")
    export_features(tmp_path / "plain", tmp_path / "plain.tsv", format="lxmert")
    assert (tmp_path / "plain.tsv").read_text().startswith("1\t480\t640\t")
    export_features(write_store(tmp_path / "store", [2]), tmp_path / "out.tsv", format="lxmert")
    (tmp_path / "objects_vocab.txt").write_text("dog\ncat\nhorse,pony\n")
    (tmp_path / "attributes_vocab.txt").write_text("red\n")
    import_features(tmp_path / "out.tsv", tmp_path / "back", format="lxmert", labels=tmp_path)
    store = FeatureStore.open(tmp_path / "back")
    names = [store.names("regions", each)[store.get("scene2", "regions")[each][0]] for each in ("labels", "attributes")]
    assert names == ["horse", "unlabelled"]
    (tmp_path / "attributes_vocab.txt").write_text("blue\n")
    with pytest.raises(ConflictError, match="other names"):
        import_features(tmp_path / "out.tsv", tmp_path / "back", format="lxmert", labels=tmp_path)


def test_the_grid_goes_through_npz_and_joins_the_regions(tmp_path):
    export_features(write_store(tmp_path / "store", [2]), tmp_path / "out", format="npz", group="grid")
    for name, seed in (("regions.tsv", 0), ("other.tsv", 1)):
        table(tmp_path / name, row("scene2", seed))
    for counts in ((1, 0), (0, 1)):
        for name, format in (("regions.tsv", "bottom-up"), ("out", "npz")):
            report = import_features(tmp_path / name, tmp_path / "back", format=format)
            assert (report.imported, report.cached) == counts
    refused = import_features(tmp_path / "other.tsv", tmp_path / "back", format="bottom-up", replace=True)
    assert "would lose its grid and global" in refused.failures[0].reason
    store = FeatureStore.open(tmp_path / "back")
    assert store.get("scene2", "regions")["features"].shape == (3, 48)
    np.testing.assert_equal(store.get("scene2", "grid"), scene(2)["grid"])
    np.testing.assert_allclose(store.get("scene2", "global")["features"], scene(2)["global"]["features"], rtol=2e-3)


@pytest.mark.parametrize("kept", [0, 30, 71, 75 + 384, 75 + 385])  # 384 characters are exactly half the features
@pytest.mark.parametrize("torn", [1, 3])
def test_a_torn_row_is_named_and_the_others_are_kept(tmp_path, torn, kept):
    lines = [row(number, number)[: kept + 2 if number == torn else None] for number in (1, 2, 3)]
    report = import_features(table(tmp_path / "in.tsv", *lines), tmp_path / "store", format="bottom-up")
    assert (report.imported, report.failed) == (2, 1)
    assert report.failures[0].reason.startswith(f"line {torn}: ")
    report = import_features(
        table(tmp_path / "in.tsv", *map(row, (1, 2, 3), (1, 2, 3))), tmp_path / "store", format="bottom-up"
    )
    assert (report.imported, report.cached, FeatureStore.open(tmp_path / "store").failures()) == (1, 2, [])


def test_tables_as_people_save_them(tmp_path):
    import_features(table(tmp_path / "clean.tsv", row(1, 1), row(2, 2)), tmp_path / "clean", format="bottom-up")
    cells = row(2, 2).split(b"\t")
    from_python_3 = b"\t".join([b'"2"', b"640.0", *cells[2:4], *(b"b'%b'" % each for each in cells[4:])])
    lines = b"\xef\xbb\xbfImage_ID\timage_w", row(1, 1), b"", b"\t\t", from_python_3 + b"\t", row(1, 1)
    report = import_features(table(tmp_path / "odd.tsv", *lines, end=b"\r\n"), tmp_path / "odd", format="bottom-up")
    assert (report.imported, report.cached, report.failed) == (2, 1, 0)
    np.testing.assert_equal(contents(tmp_path / "odd"), contents(tmp_path / "clean"))


def test_an_import_resumes_and_replaces_nothing_by_accident(tmp_path, monkeypatch):
    class Impatient(Reporter):
        def count(self, activity, done):
            if done == 5:
                raise KeyboardInterrupt

    def run(*lines, **options):
        report = import_features(table(tmp_path / "in.tsv", *lines), tmp_path / "store", format="bottom-up", **options)
        return report.imported, report.cached, report.failed

    monkeypatch.setattr(importing, "SHARD_IMAGES", 2)
    rows = [row(number, number) for number in range(7)]
    with pytest.raises(KeyboardInterrupt):
        run(*rows, reporter=Impatient())
    assert run(*rows, row(6, 99)) == (3, 4, 1)
    before = contents(tmp_path / "store")
    assert run(row(0, 99)) == (0, 0, 1)
    np.testing.assert_equal(contents(tmp_path / "store"), before)
    assert run(row(0, 99), name="other") == run(row(0, 99), replace=True) == (1, 0, 0)
    with pytest.raises(ConflictError, match="n×48"):
        run(row(9, width=12))


@pytest.mark.parametrize(
    ("format", "content", "message"),
    [
        ("lxmert", row(1), "its format is bottom-up"),
        ("bottom-up", row(1).replace(b"\t", b","), "commas instead of tabs"),
        ("bottom-up", b"PK\x03\x04", "is an archive"),
        ("bottom-up", b"", "has no features"),
        ("hdf5", row(1), "not a whole HDF5 file"),
        ("npz", row(1), "not a folder"),
    ],
)
def test_a_wrong_file_makes_no_store(tmp_path, format, content, message):
    with pytest.raises(FeatshardError, match=message):
        import_features(table(tmp_path / "in.tsv", content), tmp_path / "store", format=format)
    assert not (tmp_path / "store").exists()


def test_nothing_is_unpickled_and_bad_arrays_are_named(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (folder := tmp_path / "cocobu_att").mkdir()
    arrays = {"1": np.ones((2, 8), np.float32), "2": np.array([Trap()]), "3": np.full((2, 8), 1e6), "4": np.ones(8)}
    for name, array in arrays.items():
        np.savez(folder / name, z=array)
    (folder / "5.npz").write_bytes((folder / "1.npz").read_bytes()[:-40])
    with zipfile.ZipFile(folder / "6.npz", "w") as archive, archive.open("feat.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(folder / "7.npz", "w") as archive:
        archive.writestr("feat.npy", b"\x93NUMPY\x01\x00\x04\x00{('\n")
    np.savez(folder / "caf\udce9", z=arrays["1"])
    report = import_features(tmp_path, tmp_path / "store", format="npz")
    assert list(FeatureStore.open(tmp_path / "store")) == ["1", "caf\\xe9"]
    assert [failure.id for failure in report.failures] == list("234567")
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(FeatshardError, match="needs boxes"):
        export_features(tmp_path / "store", tmp_path / "out.tsv", format="bottom-up")


def test_ids_that_do_not_suit_a_format_are_numbered(tmp_path):
    import_features(table(tmp_path / "in.tsv", row(".."), row("../../dog", 1)), tmp_path / "store", format="bottom-up")
    assert FeatureStore.open(tmp_path / "store").image("..").path is None
    report = export_features(tmp_path / "store", tmp_path / "out", format="npz")
    assert sorted(path.name for path in tmp_path.rglob("*.npz")) == ["0.npz", "1.npz"]
    assert json.loads((tmp_path / report.id_list).read_text().splitlines()[1]) == {"id": 1, "image": "../../dog"}


@pytest.mark.parametrize("with_boxes", [True, False])
def test_an_imported_store_trains(tmp_path, with_boxes):
    captions = write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))
    export_features(write_store(tmp_path / "origin", range(63)), tmp_path / "out", format="npz")
    if not with_boxes:
        (tmp_path / "out" / "cocobu_box").rename(tmp_path / "elsewhere")
    import_features(tmp_path / "out", store := tmp_path / "store", format="npz")
    train_concepts(store, captions)
    for name in ("updown", "cfg"):
        train(store, captions, tmp_path / name, model=replace(quick_config(name), add_grid=False), schedule=SCHEDULE)
        said = caption(tmp_path / name, store, images=[f"scene{number}" for number in range(54, 63)]).captions
        assert sum(subject(number) in each.caption for number, each in enumerate(said, 54)) >= 8


def test_a_pipe_with_dotted_ids_and_an_endless_line(tmp_path, monkeypatch):
    monkeypatch.setattr(tsv, "LONGEST_LINE", 2000)
    lines = [row(f"clip{number}.01", number) for number in range(40)]
    source = table(tmp_path / "in.tsv", *lines[:20], bytes(5000), *lines[20:])
    with subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as cat:
        report = import_features(f"/dev/fd/{cat.stdout.fileno()}", tmp_path / "store", format="bottom-up")
    assert (report.imported, [failure.reason[:7] for failure in report.failures]) == (40, ["line 21"])
    export_features(tmp_path / "store", tmp_path / "out.tsv", format="lxmert")
    assert (tmp_path / "out.tsv").read_text().startswith("clip0.01\t")


def test_hdf5_gives_only_what_was_written_into_it(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(tmp_path / "in.h5", "w") as file:
        other["private"] = file["1_features"] = np.ones((2, 8), np.float32)
        file["2_features"] = h5py.ExternalLink(tmp_path / "other.h5", "private")
        file.create_dataset("3_features", (2, 8), np.float32)
        file.create_virtual_dataset("4_features", h5py.VirtualLayout((2, 8), np.float32))
    report = import_features(tmp_path / "in.h5", tmp_path / "store", format="hdf5")
    assert (report.imported, [failure.id for failure in report.failures]) == (1, list("234"))


@pytest.mark.parametrize("format", ["npz", "hdf5"])
def test_rows_that_swap_their_ids_are_not_taken_for_cached(tmp_path, format):
    def captions(*numbers):
        images = [
            {"filename": f"scene{n}.jpg", "split": "val", "imgid": at, "sentences": []} for at, n in enumerate(numbers)
        ]
        (tmp_path / "captions.json").write_text(json.dumps({"images": images}))
        return {"captions": tmp_path / "captions.json", "format": format}

    export_features(write_store(tmp_path / "origin", [0, 2]), tmp_path / "out", **captions(0, 2))
    import_features(tmp_path / "out", tmp_path / "store", **captions(2, 0))
    assert import_features(tmp_path / "out", tmp_path / "store", replace=True, **captions(0, 2)).imported == 2
    np.testing.assert_equal(contents(tmp_path / "store")["scene2.jpg"][1]["features"], scene(2)["regions"]["features"])


def test_one_odd_name_does_not_change_the_others_ids(tmp_path):
    import_features(table(tmp_path / "in.tsv", row(7), row(8), row("dog")), tmp_path / "store", format="bottom-up")
    with pytest.raises(FeatshardError, match="dog has none"):
        export_features(tmp_path / "store", tmp_path / "out", format="hdf5")
