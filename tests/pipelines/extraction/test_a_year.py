"""A folder through a year of ordinary use. Its caption file is only ever added to."""

import shutil
import unicodedata

from featshard.captioner.data import load_dataset
from featshard.pipelines import copy, export_features, remove
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.folders import extract_seeds, move, write_files
from tests.support.stores import assert_holds, marks_of, traces

EDITED = 1000  # is added to a picture's seed


class Year:
    def __init__(self, home):
        self.home, self.store, self.folders, self.splits = home, home / "store", ["photos"], {}
        self.captions, self.discarded = home / "captions.csv", []
        self.captions.write_text("image,caption\n")

    def shoot(self, seeds):
        write_files(self.home, seeds)
        with self.captions.open("a") as file:
            file.writelines(f"{name},picture number{seed}\n" for name, seed in seeds.items())

    def move(self, *renamings):
        for old, new in renamings:
            move(self.home, old, new)

    def delete(self, name):
        self.discarded.append(int((self.home / name).read_text()))
        (self.home / name).unlink()

    def end_month(self):
        extract_seeds([self.home / each for each in self.folders], self.store, prune=True)
        paths = (path for each in self.folders for path in (self.home / each).rglob("*.jpg"))
        files = {str(path.relative_to(self.home)): int(path.read_text()) for path in paths}
        store = FeatureStore.open(self.store)
        assert sorted(store) == sorted(files)
        assert_holds(store, files)
        assert all(store.image(name).path == self.home / name for name in files)
        dataset = load_dataset(self.captions, store=store)
        described = {image.id: image.texts for image in dataset.images}
        assert described == {name: (f"picture number{seed % EDITED}",) for name, seed in files.items()}
        assert len(dataset.report.missing_images) == len(self.discarded)
        assert all(self.splits.setdefault(image.texts, image.split) == image.split for image in dataset.images)
        assert traces(self.store, *(mark for seed in self.discarded for mark in marks_of(seed))) == []
        return files


def test_a_year_ends_with_one_id_for_each_file_and_its_captions_match_throughout(tmp_path):
    year, cafe = Year(tmp_path), "photos/caf\xe9.jpg"
    year.shoot({f"photos/IMG_{seed}.jpg": seed for seed in range(12)} | {unicodedata.normalize("NFD", cafe): 12})
    year.end_month()
    write_files(tmp_path, {"photos/IMG_0.jpg": EDITED})
    year.shoot({f"photos/inbox/IMG_{seed}.jpg": seed for seed in range(13, 19)})
    year.end_month()
    year.move(*((f"photos/IMG_{seed}.jpg", f"photos/winter/IMG_{seed}.jpg") for seed in range(6)))
    year.end_month()
    year.delete("photos/winter/IMG_1.jpg")
    year.move(("photos/winter/IMG_2.jpg", "photos/winter/sledge.jpg"), (unicodedata.normalize("NFD", cafe), cafe))
    year.end_month()
    year.move(("photos", "pictures"))
    year.folders = ["pictures"]
    year.end_month()
    year.shoot({f"theirs/DSC_{seed}.jpg": seed for seed in range(20, 25)})
    extract_seeds(tmp_path / "theirs", tmp_path / "their.store")
    year.move(("theirs/DSC_20.jpg", "theirs/best.jpg"))
    extract_seeds(tmp_path / "theirs", tmp_path / "their.store")
    copy(tmp_path / "their.store", year.store)
    year.folders.append("theirs")
    year.end_month()
    year.move(("theirs", "pictures/borrowed"), ("pictures/inbox", "pictures/spring"))
    year.folders.remove("theirs")
    year.end_month()
    copy(tmp_path / "their.store", year.store)  # they still have the earlier names
    vacuum(year.store)
    year.end_month()
    year.move(("pictures/IMG_6.jpg", "x"), ("pictures/IMG_7.jpg", "pictures/IMG_6.jpg"), ("x", "pictures/IMG_7.jpg"))
    write_files(tmp_path, {"pictures/winter/sledge.jpg": 2 + EDITED})
    year.end_month()
    remove(year.store, "photos/IMG_2.jpg")
    year.delete("pictures/winter/sledge.jpg")
    year.discarded[-1] = 2
    year.end_month()
    copy(year.store, tmp_path / "new.store")
    shutil.rmtree(year.store)
    year.store = tmp_path / "new.store"
    year.end_month()
    year.move(("pictures", "photos"))
    year.folders = ["photos"]
    year.move(("photos/IMG_6.jpg", "photos/seven.jpg"), ("photos/IMG_7.jpg", "photos/six.jpg"))
    files = year.end_month()
    assert len(files) == 22
    assert export_features(year.store, tmp_path / "all.tsv", format="lxmert").exported == 22
    assert not verify(year.store).damage
