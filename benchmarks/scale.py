"""Measures stores of 12,000, 123,000 and 1.2 million generated images, each with 36 regions and a global vector, in
shards of 500. The first has 2,048 values a region; the others have 16 and 4, to fit the disk.

WORK keeps the stores between runs, and needs 15 GB. Commands are timed whole, start-up included.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks import generated_stores
from benchmarks.timing import duration, machine, measured_command, timed, timed_in_new_process
from featshard.cli.figure_table import print_figures
from featshard.store import FeatureStore
from featshard.store.writer import open_writer
from tests.support.photos import COMMAND, write_image
from tests.support.serving import serving

WIDTHS = {12_000: 2048, 123_000: 16, 1_200_000: 4}
Figures = Iterator[tuple[str, str]]


def reading(root: Path, images: int) -> list[tuple[str, str]]:
    def batches() -> str:
        picks = ([generated_stores.image_id(each) for each in random.integers(images, size=64)] for _ in range(30))
        return duration(np.median([timed(partial(store.batch, ids, "regions"))[0] for ids in picks]))

    store, figures = FeatureStore.open(root), []
    name = generated_stores.image_id(images // 2)
    names = {"id": name, "file name": Path(name).name, "stem": Path(name).stem, "COCO number": images // 2}
    for kind, each in names.items():
        figures.append(
            (f"First record by {kind}", duration(timed(partial(FeatureStore.open(root).get, each, "regions"))[0]))
        )
    store.get(name, "regions")
    for shard in root.glob("shards/regions-*/*"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for state in ("cold", "warm"):
        random = np.random.default_rng(0)
        figures.append((f"Random batch of 64, {state}", batches()))
    return figures


def opening(root: Path) -> Figures:
    program = "import sys, time; from featshard.store import FeatureStore; start = time.perf_counter(); store = "
    program += "FeatureStore.open(sys.argv[1]); {}print(time.perf_counter() - start)"
    for title, more in (("Opening", ""), ("Opening and a record", "store.get(next(store.ids()), 'regions'); ")):
        _, megabytes, output = measured_command(sys.executable, "-c", program.format(more), root)
        yield title, f"{duration(float(output))}; {megabytes:,.0f} MB"


def command(title: str, *arguments: object) -> tuple[str, str]:
    seconds, megabytes, _ = measured_command(COMMAND, *arguments)
    return title, f"{duration(seconds)}; {megabytes:,.0f} MB"


def searching(root: Path) -> Figures:
    routes = {
        "next page": "search?offset=6000",
        "search by name": "search?kind=name&q=77{}",
        "search by object": "search?kind=object&q=label{}",
        "neighbours": "neighbours?id={}",
    }
    with serving(root) as service:
        for title, route in routes.items():
            answers = [timed(partial(service.request, f"/v1/page/{route.format(turn)}")) for turn in range(6)]
            assert all(response.status == 200 for _, response in answers)
            first, *later = (seconds for seconds, _ in answers)
            yield f"Page, {title}: first; later", f"{duration(first)}; {duration(np.median(later))}"


def changing(root: Path, images: int, width: int) -> Figures:
    """On a copy made of hard links, which leaves the original as it was."""
    shutil.rmtree(home := root.parent / "changing", ignore_errors=True)
    yield command("`copy`", "copy", root, "-o", home / "copied")
    shutil.rmtree(home / "copied")
    copy = shutil.copytree(root, home / "store", copy_function=os.link)
    yield command(
        "`extract`, nothing new", "extract", root.parent / "photos", "-o", copy, *generated_stores.EXTRACT_OPTIONS
    )
    photo = write_image(home / "new" / "photo.png", 0)
    yield command("`extract`, one more image", "extract", photo, "-o", copy, *generated_stores.EXTRACT_OPTIONS)
    with open_writer(copy) as writer:
        starts = range(2 * images, 2 * images + 5 * generated_stores.SHARD_IMAGES, generated_stores.SHARD_IMAGES)
        sealed = (
            generated_stores.seal(writer, generated_stores.versions(width), range(s, s + generated_stores.SHARD_IMAGES))
            for s in starts
        )
        first, *later = (timed(partial(writer.publish, *each))[0] for each in sealed)
    yield "Publishing a shard of each group: first; later", f"{duration(first)}; {duration(np.median(later))}"
    yield command("`vacuum`, merging every shard", "vacuum", copy)
    shutil.rmtree(home)


def removing(root: Path, images: int) -> Figures:
    """On a copy made of hard links, too."""

    def remove(title: str, *names: str) -> tuple[str, str]:
        before = sum(os.times()[2:4])
        _, figures = command(title, "remove", copy, *names, "--yes")
        return title, f"{figures}; {duration(sum(os.times()[2:4]) - before)} of processor time"

    shutil.rmtree(copy := root.parent / "removing", ignore_errors=True)
    shutil.copytree(root, copy, copy_function=os.link)
    first, second, third = (generated_stores.image_id(images * fifth // 5 + 1) for fifth in (1, 2, 3))
    yield remove("One image, by id", first)
    yield remove("One image, by stem", Path(second).stem)
    yield remove("100 images, spread evenly", *map(generated_stores.image_id, range(0, images, images // 100)))
    measured_command(COMMAND, "vacuum", copy)
    yield remove("One image, after `vacuum`", third)
    shutil.rmtree(copy)


@click.command(help=__doc__)
@click.argument("work", type=Path)
@click.option(
    "--images",
    "sizes",
    multiple=True,
    type=click.Choice([str(each) for each in WIDTHS]),
    default=list(map(str, WIDTHS)),
)
@click.option("--remove", "of_removal", is_flag=True, help="Time `remove` instead.")
def main(work: Path, sizes: tuple[str, ...], of_removal: bool) -> None:
    columns = []
    for images, width in ((int(size), WIDTHS[int(size)]) for size in sizes):
        root = generated_stores.generate(work.resolve() / str(images), images, width)
        if of_removal:
            columns.append({"": f"{images:,}", **dict(removing(root, images))})
            continue
        columns.append(
            {
                "": f"{images:,}",
                "On disk": f"{sum(file.stat().st_size for file in root.rglob('*')) / 1e9:.1f} GB",
                **dict(opening(root)),
                **dict(timed_in_new_process(partial(reading, root, images))[1]),
                **dict([command("`info`", "info", root), command("`verify`", "verify", root)]),
                **dict(searching(root)),
                **dict(changing(root, images, width)),
            }
        )
    print(machine())
    print_figures([[title, *(column[title] for column in columns)] for title in columns[0]])


if __name__ == "__main__":
    main()
