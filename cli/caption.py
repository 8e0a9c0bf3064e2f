from pathlib import Path
from typing import Any

import click

from featshard.cli.options import (
    PATH,
    cache_options,
    ignore_folders_option,
    json_option,
    moved_weights_options,
    overwrite_option,
    placement_options,
)


@click.command("caption")
@click.argument("run", type=PATH)
@click.argument("source")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="OUT",
    help="A .jsonl, .csv or COCO .json file. Without it, captions are printed.",
)
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="Only this split of the run's data set.")
@ignore_folders_option
@click.option("--image", "images", multiple=True, metavar="NAME", help="Only this image. Can be repeated.")
@click.option("--beam", type=int, default=3, show_default=True, help="1 is greedy search.")
@click.option(
    "--nucleus", type=float, metavar="P", help="Sample from the likeliest words that hold P of the probability."
)
@click.option("--n-best", type=int, default=1, metavar="N", help="Captions for each image.")
@click.option("--length-penalty", type=float, default=0.0, metavar="A", help="Rank by log probability / length ** A.")
@click.option("--no-repeat", type=int, default=0, metavar="N", help="Let no run of N words occur twice.")
@click.option("--max-words", type=int, default=20, show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, metavar="N", help="For --nucleus.")
@click.option("--with", "partners", multiple=True, type=PATH, metavar="RUN", help="Add this run to an ensemble.")
@click.option("--attention", type=PATH, metavar="DIR", help="Draw where the model looked for each word.")
@click.option("--sheet", type=PATH, metavar="PICTURE", help="Draw the photographs with their captions.")
@click.option("--beside", multiple=True, type=PATH, metavar="RUN", help="Add this run's captions to the sheet.")
@overwrite_option
@moved_weights_options
@cache_options
@placement_options
@json_option
def command(run: Path, source: str, partners: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Caption a store, a store's URL, a folder or one image. With -o, the same command resumes."""
    from featshard.captioner.search_settings import SearchSettings
    from featshard.cli.terminal import conclude, say, terminal_reporter

    search = SearchSettings(**{name: options.pop(name) for name in SearchSettings.__struct_fields__})
    from featshard.pipelines import caption
    from featshard.store import FeatureStore
    from featshard.store.backends.opening import is_url

    cache = {name: options.pop(name) for name in ("cache", "cache_gigabytes")}
    images = FeatureStore.open(source, **cache) if is_url(source) else source
    with terminal_reporter() as reporter:
        report = caption([run, *partners], images, search=search, reporter=reporter, **options)
    for each in () if as_json else report.captions:
        for text in (each.caption, *(other.caption for other in each.alternatives)):
            say(f"{each.image}: {text}")
    conclude(f"Captioned {report.captioned:,}", report, as_json)
