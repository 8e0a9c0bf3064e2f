import click

from featshard.cli.options import json_option, store_or_url_argument


@click.command("vacuum")
@store_or_url_argument
@click.option("--drop-version", "drop_versions", multiple=True, metavar="ID", help="Delete this version of a group.")
@click.option("--yes", is_flag=True, help="Do not ask before deleting a version that is current or that another needs.")
@json_option
def command(store: str, drop_versions: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Merge small shards and drop superseded records. Safe beside readers."""
    from featshard.cli.terminal import ask_or_stop, print_json, say
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.upkeep.vacuum import reasons_to_keep, vacuum

    if drop_versions and not yes and (reasons := reasons_to_keep(store, drop_versions)):
        say("\n".join(reasons), err=True)
        ask_or_stop("Delete the features for good?", "Nothing was deleted.")
    report = vacuum(store, drop_versions=drop_versions)
    if as_json:
        print_json(report)
        return
    for moment, size in (("Before", report.before), ("After", report.after)):
        say(f"{moment}: {size.records:,} records, {format_bytes(size.bytes)} in {size.shards:,} shards")
