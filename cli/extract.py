from pathlib import Path
from typing import Any

import click

from featshard.cli.options import PATH, json_option, output_store_option, placement_options
from featshard.extract.settings import GROUPS, PRESETS, SELECTIONS


def _groups(context: click.Context, parameter: click.Parameter, value: str) -> list[str]:
    return [click.Choice(GROUPS, case_sensitive=False)(name.strip(), parameter, context) for name in value.split(",")]


def _sides(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    short, _, long = value.partition("/")
    if not (short.isdecimal() and long.isdecimal()):
        raise click.BadParameter("give the short side and the limit of the long one, such as 600/1000")
    return int(short), int(long)


@click.command("extract")
@click.argument("sources", nargs=-1, required=True, type=PATH)
@output_store_option
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    default="paper",
    show_default=True,
    help="paper: Faster R-CNN and ResNet-152. compact: DETR and ResNet-50, for laptops.",
)
@click.option("--features", default=",".join(GROUPS), show_default=True, callback=_groups, metavar="GROUPS")
@click.option("--detector", metavar="NAME", help="Instead of the preset's: frcnn, detr or detectron2:CONFIG.")
@click.option("--detector-weights", type=PATH, metavar="DIR", help="The detector's weights, instead of a download.")
@click.option("--detector-size", callback=_sides, metavar="SHORT/LONG", help="Faster R-CNN's input, such as 800/1333.")
@click.option("--selection", type=click.Choice(SELECTIONS), help="How Faster R-CNN's boxes are chosen.  [default: nms]")
@click.option("--boxes", type=PATH, metavar="FILE", help="Take features at these boxes instead of detecting.")
@click.option("--backbone", metavar="NAME", help="Instead of the preset's: any timm ResNet.")
@click.option("--backbone-weights", type=PATH, help="The backbone's weights, instead of a download.")
@placement_options
@click.option("--name", help="Begin new ids with this instead of the source folder's name.")
@click.option("--replace", is_flag=True, help="Let images from another folder take over ids that the store has.")
@json_option
def command(sources: tuple[Path, ...], store: Path, as_json: bool, **options: Any) -> None:
    """Extract features from folders of images into a store.

    Only what the store lacks is computed, so the same command resumes an interrupted job.
    """
    from featshard.cli.terminal import conclude, terminal_reporter
    from featshard.pipelines import extract

    with terminal_reporter() as reporter:
        report = extract(sources, store, reporter=reporter, **options)
    conclude(f"Extracted {report.extracted:,}, cached {report.cached:,}", report, as_json)
