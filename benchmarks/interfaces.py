"""Times every command, and the Python function behind it, on a small and a large generated input.

A command is timed whole. A function is timed in a new process, after its import. Memory is the process's peak.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import skimage.data
from PIL import Image

from benchmarks import generated_stores
from benchmarks.timing import duration, machine, measured_command, timed
from featshard.cli.figure_table import print_figures
from tests.support.photos import COMMAND
from tests.support.serving import TOKENS, UPLOAD, serving

LARGE, THUMBNAILS, PHOTOS, RESULTS, WORDS = 2000, 100, 12, 40_000, 10_000
PROGRAM = """
import time
from pathlib import Path
from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import read_results
from featshard.store import FeatureStore
from featshard.{0} import {1}
started = time.perf_counter()
{2}
print(time.perf_counter() - started)
"""


class Case(NamedTuple):
    title: str
    command: str | None
    module: str | None = None
    call: str = ""  # it begins with the name that `module` gives
    before: Callable[[], object] = lambda: None


def write_inputs() -> None:
    random, scene = np.random.default_rng(0), Image.fromarray(skimage.data.coffee())
    for folder, count, size in (
        ("one", 1, (600, 400)),
        ("thumbnails", THUMBNAILS, (96, 64)),
        ("photos", PHOTOS, (4000, 3000)),
    ):
        Path(folder).mkdir()
        pixels = np.asarray(scene.resize(size)) // 8 * 7 + random.integers(0, 12, (*size[::-1], 3), np.uint8)
        for number in range(count):
            Image.fromarray(np.roll(pixels, 97 * number, axis=(0, 1)) + number % 7).save(
                f"{folder}/{number}.jpg", quality=92
            )
    generated_stores.generate(Path("generated"), LARGE, 2048)
    words = np.array(["".join(letters) for letters in random.choice(list("abcdefghiklmnoprstu"), (WORDS, 7))])
    for name, images, vocabulary, length in (
        ("short", THUMBNAILS, 50, 8),
        ("long", LARGE, WORDS, 40),
        ("many", RESULTS, WORDS, 12),
    ):
        captions = [
            [" ".join(each) for each in of_image]
            for of_image in random.choice(words[:vocabulary], (images, 6, length)).tolist()
        ]
        for file, part in ((name, slice(5)), (f"{name}-results", slice(5, 6))):
            rows = (
                {"image": str(number), "caption": texts[part], "split": "train" if number % 10 else "val"}
                for number, texts in enumerate(captions)
            )
            Path(f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def removing(name: str) -> Callable[[], None]:
    return lambda: shutil.rmtree(name) if os.path.isdir(name) else Path(name).unlink(missing_ok=True)


def copying(store: str, to: str = "copy", lose: str = "nothing") -> Callable[[], None]:
    def copy() -> None:
        removing(to)()
        for shard in sorted(Path(shutil.copytree(store, to, copy_function=os.link)).glob(f"shards/{lose}-*/*"))[:1]:
            shard.unlink()

    return copy


def cases() -> Iterator[Case]:
    yield Case("`--help`", "--help")
    for folder, title in (
        ("one", "one image"),
        ("thumbnails", f"{THUMBNAILS} thumbnails"),
        ("photos", f"{PHOTOS} of 12 megapixels"),
    ):
        call = f"extract('{folder}', '{folder}.store', preset='compact')"
        yield Case(
            f"`extract`, {title}",
            f"extract {folder} -o {folder}.store --preset compact",
            "pipelines",
            call,
            removing(f"{folder}.store"),
        )
    for store, title in (("thumbnails", "a thumbnail"), ("photos", "12 megapixels")):
        yield Case(
            f"`show`, {title}", f"show {store}.store 0 -o 0.png", "pipelines", f"show('{store}.store', '0', '0.png')"
        )
    yield Case("`repair`, one image", "repair copy", "pipelines", "repair('copy')", copying("one.store", lose="global"))
    for store, size in (("one.store", "1"), ("generated/store", f"{LARGE:,}")):
        yield Case(f"`info`, {size}", f"info {store}", "store.summary", f"summarise('{store}')")
        yield Case(f"`verify`, {size}", f"verify {store}", "store.verify", f"verify(Path('{store}'))")
        yield Case(
            f"`diff`, {size}", f"diff {store} {store}", "store.diff", f"diff(*[FeatureStore.open('{store}')] * 2)"
        )
        yield Case(f"`vacuum`, {size}", "vacuum copy", "store.vacuum", "vacuum(Path('copy'))", copying(store))
        for kind in ("bottom-up",) if size == "1" else ("bottom-up", "npz", "hdf5"):
            call = f"export_features('{store}', 'out', format='{kind}')"
            yield Case(
                f"`export` {kind}, {size}", f"export {store} -o out --format {kind}", "pipelines", call, removing("out")
            )
            call = f"import_features('out', 'imported', format='{kind}')"
            yield Case(
                f"`import` {kind}, {size}",
                f"import out -o imported --format {kind}",
                "pipelines",
                call,
                removing("imported"),
            )
    for store, text, title in (
        ("thumbnails.store", "short", f"{THUMBNAILS}"),
        ("imported", "long", f"{LARGE:,} with long captions"),
    ):
        data, arguments = f"--captions {text}.jsonl", f"'copy', '{text}.jsonl'"
        yield Case(
            f"`dataset`, {title}", f"dataset {data}", "captioner.data", f"load_dataset('{text}.jsonl').vocabulary()"
        )
        yield Case(
            f"`train-concepts`, {title}",
            f"train-concepts copy {data}",
            "pipelines",
            f"train_concepts({arguments})",
            copying(store),
        )
        yield Case(
            f"`train` cfg, an epoch of each stage, {title}",
            f"train copy {data} --model cfg --size small --xe-epochs 1 --scst-epochs 1 -o {text}.run",
            "pipelines",
            f"train({arguments}, '{text}.run', model='cfg', size='small', xe_epochs=1, scst_epochs=1)",
            removing(f"{text}.run"),
        )
        yield Case(
            f"`caption`, a store of {title}", f"caption {text}.run copy", "pipelines", f"caption('{text}.run', 'copy')"
        )
        yield Case(
            f"`borrow-concepts`, {title}",
            "borrow-concepts borrower --from copy",
            "pipelines",
            "borrow_concepts('borrower', 'copy')",
            copying(store, "borrower"),
        )
    yield Case(
        "`caption`, one photograph", "caption short.run one/0.jpg", "pipelines", "caption('short.run', 'one/0.jpg')"
    )
    for text, size in (("short", THUMBNAILS), ("many", RESULTS)):
        call = f"evaluate(read_results('{text}-results.jsonl', f := read_caption_file('{text}.jsonl')), f.references())"
        yield Case(
            f"`evaluate`, {size:,}",
            f"evaluate {text}-results.jsonl --references {text}.jsonl",
            "captioner.metrics",
            call,
        )


def measure(case: Case) -> list[str]:
    cells = ["", ""]
    if case.command:
        case.before()
        seconds, megabytes, _ = measured_command(COMMAND, *case.command.split())
        cells[0] = f"{duration(seconds)}; {megabytes:,.0f} MB"
    if case.module:
        case.before()
        name = case.call.partition("(")[0]
        _, megabytes, output = measured_command(sys.executable, "-c", PROGRAM.format(case.module, name, case.call))
        cells[1] = f"{duration(float(output.split()[-1]))}; {megabytes:,.0f} MB"
    click.echo(f"{case.title}: {' | '.join(cells)}", err=True)
    return [case.title, *cells]


def served_rows(root: str, size: str, *options: str) -> Iterator[list[str]]:
    os.environ.update(TOKENS)
    started = time.perf_counter()
    with serving(root, *options) as service:
        yield [f"`serve`, {size}: start", duration(time.perf_counter() - started), ""]
        call, command = f"mirror('{service.url}', Path('mirror'))", f"mirror {service.url} -o mirror"
        yield measure(Case(f"`mirror`, {size}", command, "store.mirror", call, removing("mirror")))
        read = partial(service.open().get, 0, "regions")
        yield [f"A record from the URL, {size}", "", duration(np.median([timed(read)[0] for _ in range(50)]))]
        for folder in ("thumbnails", "photos") if options else ():
            bodies = (Path(f"{folder}/{number}.jpg").read_bytes() + b"new" for number in range(5))
            answers = [timed(partial(service.request, "/v1/uploads", UPLOAD, body=body)) for body in bodies]
            assert all(response.status == 200 for _, response in answers)
            yield [f"An upload of the {folder}, captioned", duration(np.median([each for each, _ in answers])), ""]


def interface_rows() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_inputs()
        return [
            ["", "Command", "Python"],
            *map(measure, cases()),
            *served_rows("generated/store", f"{LARGE:,}"),
            *served_rows(
                shutil.copytree("thumbnails.store", "served"),
                "with a run",
                "--uploads",
                "uploads",
                "--run",
                "short.run",
            ),
        ]


@click.command(help=__doc__)
def main() -> None:
    rows = interface_rows()
    print(machine())
    print_figures(rows)


if __name__ == "__main__":
    main()
