"""Times warm random batches of 64 images' regions: from a store, from one compressed .npz for each image,
from HDF5 with one dataset for each image, and as a plain copy in memory."""

import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import click
import h5py
import numpy as np

from benchmarks.timing import machine, timed
from featshard.store import FeatureStore

BATCH = 64


def median_seconds(read: Callable[[np.ndarray], object], images: int, batches: int) -> float:
    random = np.random.default_rng(0)
    read(np.arange(images))
    return float(np.median([timed(lambda: read(random.choice(images, BATCH)))[0] for _ in range(batches)]))


@click.command(help=__doc__)
@click.argument("path", metavar="STORE", type=Path)
@click.option("--images", default=2000, show_default=True)
def main(path: Path, images: int) -> None:
    store = FeatureStore.open(path)
    ids = list(islice(store.ids("regions"), images))
    features = store.batch(ids, "regions")["features"]
    print(f"{machine()}; {len(ids)} images of {features.shape[1:]} {features.dtype}")
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{folder}/all.h5", "w") as hdf5:
            for index in range(len(ids)):
                np.savez_compressed(f"{folder}/{index}.npz", feat=features[index])
                hdf5[f"{index}_features"] = features[index]
        with h5py.File(f"{folder}/all.h5") as hdf5:
            readers = {
                "featshard, all fields, checksums on": lambda batch: store.batch([ids[i] for i in batch], "regions"),
                "npz, features only": lambda batch: np.stack([np.load(f"{folder}/{i}.npz")["feat"] for i in batch]),
                "HDF5, features only": lambda batch: np.stack([hdf5[f"{i}_features"][()] for i in batch]),
                "memory copy": lambda batch: features[batch],
            }
            seconds = {
                name: median_seconds(read, len(ids), 20 if "npz" in name else 200) for name, read in readers.items()
            }
    ours = next(iter(seconds.values()))
    for name, each in seconds.items():
        print(f"  {name}: {each * 1000:.2f} ms, {each / ours:.2f}× featshard's time")


if __name__ == "__main__":
    main()
