from typing import Any

import click

from featshard.cli.options import device_option, json_option, moved_weights_options, ray_options, store_or_url_argument


@click.command("repair")
@store_or_url_argument
@click.option("--give-up", is_flag=True, help="Drop missing shards even if their records cannot be made again.")
@moved_weights_options
@ray_options
@device_option
@json_option
def command(store: str, as_json: bool, **options: Any) -> None:
    """Mend a damaged store, computing only the records that it lost."""
    from featshard.cli.terminal import conclude, say_damage, terminal_reporter
    from featshard.pipelines import repair

    with terminal_reporter() as reporter:
        report = repair(store, reporter=reporter, **options)
    if not as_json:
        say_damage(report.damage)
    conclude(f"Damaged files: {len(report.damage):,}. Images computed again: {report.computed:,}", report, as_json)
