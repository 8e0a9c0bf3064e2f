from functools import partial

import click

from featshard.cli.options import json_option


@click.command("diff")
@click.argument("first")
@click.argument("second")
@json_option
def command(first: str, second: str, as_json: bool) -> None:
    """Compare two stores by group: cosine, box agreement, missing images and recipes."""
    from featshard.cli.terminal import print_json, say, say_list, terminal_reporter
    from featshard.store import FeatureStore
    from featshard.store.upkeep.diff import diff

    with terminal_reporter() as reporter:
        report = diff(FeatureStore.open(first), FeatureStore.open(second), partial(reporter.progress, "Comparing"))
    if as_json:
        print_json(report)
        return
    for group, result in report.items():
        say(f"{group}: {result.compared:,} images compared")
        for name, measure in result.measures.items():
            say(f"  {name}: mean {measure.mean:.4f}, worst {measure.worst:.4f} ({measure.worst_image})")
        for store, missing in ((second, result.only_in_first), (first, result.only_in_second)):
            if missing:
                say(f"  missing from {store}: {len(missing):,}")
                say_list(missing, indent="    ")
        for setting, ours, theirs in result.recipe_differences:
            say(f"  {setting}: {ours} against {theirs}")
