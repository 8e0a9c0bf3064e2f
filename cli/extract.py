from pathlib import Path
from typing import Any

import click

from featshard.cli.options import PATH, ignore_folders_option, json_option, output_store_option, placement_options
from featshard.extract.settings import PRESETS, SELECTIONS
from featshard.store.layout.versions import GROUPS


def _groups(context: click.Context, parameter: click.Parameter, value: str | None) -> list[str] | None:
    if value is None:
        return None
    from featshard.extract.registry import makers

    kinds = click.Choice(sorted(makers()), case_sensitive=False)
    return [kinds(name.strip(), parameter, context) for name in value.split(",")]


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
    help="siglip: SigLIP 2 and DETR, the default for a new store. paper: Faster R-CNN and ResNet-152. "
    "compact: DETR and ResNet-50, a small download.",
)
@click.option(
    "--set", "feature_set", metavar="NAME", help="Keep these features beside the others, as NAME.grid and so on."
)
@click.option(
    "--features",
    callback=_groups,
    metavar="GROUPS",
    help=f"Any of {','.join(GROUPS)}.  [default: those that the store has; all four for a new one]",
)
@click.option("--objects", type=PATH, metavar="FILE", help="Name the regions with these words, one on each line.")
@click.option(
    "--attributes", type=PATH, metavar="FILE", help="Describe the regions with these words, one on each line."
)
@click.option("--boxes", type=PATH, metavar="FILE", help="Take features at these boxes instead of detecting.")
@ignore_folders_option
@click.option(
    "--backbone",
    metavar="NAME",
    help="The encoder, instead of the preset's: a timm name, a Hub repository, a folder, or package.module:function.",
)
@click.option("--backbone-weights", type=PATH, help="The backbone's weights, instead of a download.")
@click.option(
    "--detector", metavar="NAME", help="Instead of the preset's: frcnn, detr, a DETR on the Hub, or detectron2:CONFIG."
)
@click.option("--detector-weights", type=PATH, metavar="DIR", help="The detector's weights, instead of a download.")
@click.option("--detector-size", callback=_sides, metavar="SHORT/LONG", help="Faster R-CNN's input, such as 800/1333.")
@click.option("--selection", type=click.Choice(SELECTIONS), help="How Faster R-CNN's boxes are chosen.  [default: nms]")
@placement_options
@click.option("--name", help="Begin new ids with this instead of the source folder's name.")
@click.option("--replace", is_flag=True, help="Let images from another folder take over ids that the store has.")
@click.option("--recompute", is_flag=True, help="Compute these images again, even if the store has their features.")
@click.option(
    "--from-list", type=PATH, metavar="FILE", help="Take only those images of the sources that this file names."
)
@click.option("--prune", is_flag=True, help="Remove from the store the images whose files have been deleted.")
@json_option
def command(sources: tuple[Path, ...], store: Path, as_json: bool, **options: Any) -> None:
    """Extract features from folders of images into a store.

    Only what the store lacks is computed, so the same command resumes an interrupted job.
    An existing store remembers its models, so adding to it needs no option.
    """
    from featshard.cli.terminal import conclude, say, say_list, terminal_reporter
    from featshard.pipelines import extract

    with terminal_reporter() as reporter:
        report = extract(sources, store, reporter=reporter, **options)
    if report.deleted:
        outcome = "They were removed from the store." if report.pruned else "--prune removes them from the store."
        say(f"Images whose files have been deleted: {len(report.deleted):,}. {outcome}", err=True)
        say_list(report.deleted, err=True)
    if report.out_of_reach:
        say(
            f"Images in folders that are missing, unreadable or without images: {len(report.out_of_reach):,}. "
            "They are never pruned, since a disk may only be unmounted. "
            "If a folder is gone for good, give it to `featshard remove --keep-old-ids`:",
            err=True,
        )
        say_list(report.lost_folders, err=True)
    if report.never_seen:
        say(
            f"Images that came by `copy`, and whose files this store has never seen: {len(report.never_seen):,}. "
            "They are never pruned, since another machine may have them.",
            err=True,
        )
    moved = f", moved {report.moved:,}" if report.moved else ""
    ids = f"New images {report.new:,}, replaced {report.replaced:,}{moved}."
    conclude(f"{ids} Extracted {report.extracted:,}, cached {report.cached:,}", report, as_json)
