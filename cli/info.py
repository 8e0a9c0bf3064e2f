import click

from featshard.cli.options import json_option, store_or_url_argument


@click.command("info")
@store_or_url_argument
@json_option
def command(store: str, as_json: bool) -> None:
    """Describe a store: its images, groups, recipes and failed inputs."""
    from featshard.cli.terminal import failure_lines, print_json, say, say_list
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.layout.versions import recipe_settings
    from featshard.store.upkeep.summary import summarise

    summary = summarise(store)
    if as_json:
        print_json(summary)
        return
    say(f"{summary.path}: {summary.images:,} images, {format_bytes(summary.bytes)}, format {summary.format}")
    say_list([f"{source.name + '/' if source.name else 'imported'} from {source.folder}" for source in summary.sources])
    others = [("not current", version) for version in summary.other_versions]
    described: dict[str, list[tuple[str, object]]] = {}
    for title, version in [*summary.groups.items(), *others]:
        recipe = [*version.models.items(), *recipe_settings(version.recipe)]
        if like := next((group for group, rows in described.items() if all(row in recipe for row in rows)), None):
            recipe = [("recipe", f"as for {like}"), *(row for row in recipe if row not in described[like])]
        elif recipe and title in summary.groups:
            described[title] = recipe
        say(f"\n{title}: {version.images:,} images, {format_bytes(version.bytes)} in {version.shards:,} shards")
        rows = [
            ("version", version.version),
            ("fields", ", ".join(f"{name} {layout}" for name, layout in version.fields.items())),
            ("records", ", ".join(f"{count:,} ({how})" for how, count in version.records_by_precision.items())),
            *recipe,
        ]
        width = max(len(setting) for setting, _ in rows)
        for setting, value in rows:
            say(f"  {setting:{width}}  {value}")
    if summary.failures:
        say(f"\nfailed: {len(summary.failures):,}")
        say_list(failure_lines(summary.failures))
