"""Times `load_captioner`: loading, one new photograph at a time, and a list of them."""

import time
from importlib import import_module
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.timing import duration, machine, timed
from featshard.cli.figure_table import print_figures


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True))
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--photos", default=30, show_default=True, help="How many of the folder's JPEG files to caption.")
def main(run: str, folder: Path, photos: int) -> None:
    paths, started = sorted(folder.glob("*.jpg"))[:photos], time.perf_counter()
    load_captioner = import_module("featshard.pipelines").load_captioner
    rows = [["Importing", duration(time.perf_counter() - started)]]
    seconds, captioner = timed(lambda: load_captioner(run))
    rows += [["Loading", duration(seconds)], ["The first photograph", duration(timed(lambda: captioner(paths[0]))[0])]]
    large = Image.open(paths[0]).resize((4000, 3000))
    for title, images in (("A file", paths[1:]), ("A PIL image of 12 megapixels", [large] * 5)):
        times = [timed(lambda image=image: captioner(image))[0] for image in images]
        rows.append([f"{title}: median; slowest", f"{duration(np.median(times))}; {duration(max(times))}"])
    rows.append([f"Each of a list of {len(paths)}", duration(timed(lambda: captioner(paths))[0] / len(paths))])
    print(machine())
    print_figures(rows)


if __name__ == "__main__":
    main()
